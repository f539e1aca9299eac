"""SigLIP 2's text encoder."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from refcore.backbones.base import Encoder, WeightsSource
from refcore.backbones.clip_tokenizer import build_dummy_tokenizer
from refcore.backbones.siglip.image import EPSILON, SIGLIP, WIDTH
from refcore.backbones.transformer import LAYERS, ClipLayer, convert_layer_weights, rename_weights
from refcore.io import hub
from refcore.runtime.devices import upload

TOKENS = 64  # SigLIP pads every text to this, and gives other vectors without the padding
_CACHE_SIZE = 20_000


def load_siglip_text_encoder(source: WeightsSource) -> "SiglipTextEncoder":
    if source.weights == "random":
        tokenizer = build_dummy_tokenizer()
    else:
        file = source.get_file(SIGLIP, "tokenizer.json")
        with hub.wrap_read_errors(file):
            tokenizer = Tokenizer.from_file(str(file))
    encoder = source.load_encoder(lambda: SiglipTextEncoder(tokenizer), SIGLIP, packs=True)
    if source.weights != "random":
        published = hub.read_tensors(source.get_file(SIGLIP, "model.safetensors"))
        encoder.embedding = published["text_model.embeddings.token_embedding.weight"]
    return encoder


class SiglipTextEncoder(Encoder):
    frozen = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        tokenizer.enable_padding(length=TOKENS)
        tokenizer.enable_truncation(TOKENS)
        self.tokenizer = tokenizer
        # Not a parameter: its 790 MB stay mapped from the file, and only the rows used are read.
        self.embedding = torch.randn(tokenizer.get_vocab_size(), WIDTH)
        self.positions = nn.Parameter(torch.zeros(TOKENS, WIDTH))
        self.layers = nn.ModuleList(
            ClipLayer(WIDTH, quick=False, epsilon=EPSILON) for _ in range(LAYERS)
        )
        self.last_norm = nn.LayerNorm(WIDTH, EPSILON)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self._cache: dict[str, Tensor] = {}

    def get_quantizable_modules(self) -> list[nn.Module]:
        return [self.layers]

    def encode(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [N,S], and zeros for an empty text."""
        if len(self._cache) > _CACHE_SIZE:
            self._cache = {}
        cache = self._cache  # another thread may replace it meanwhile
        cache[""] = torch.zeros_like(self.projection.bias)
        new = sorted({text for text in texts if text not in cache})
        size = 1 if self.positions.is_cpu else 256  # so that int8's rounding ignores the batch
        for start in range(0, len(new), size):
            cache.update(
                zip(new[start : start + size], self(new[start : start + size]), strict=True)
            )
        return torch.stack([cache[text] for text in texts])

    def precompute(self, texts: Sequence[str], cached: Callable[..., Any]) -> None:
        for part, vectors in cached(self, self.encode, texts, 256):
            self._cache.update(zip(part, vectors.to(self.positions.device), strict=True))

    @torch.no_grad()
    def forward(self, texts: list[str]) -> Tensor:
        ids = torch.tensor([encoding.ids for encoding in self.tokenizer.encode_batch(texts)])
        hidden = upload(self.embedding[ids], self.positions.device) + self.positions
        hidden = hidden.bfloat16() if self.precision == "bfloat16" else hidden
        for layer in self.layers:
            hidden = layer(hidden)
        return F.normalize(self.projection(self.last_norm(hidden[:, -1].float())), dim=-1)

    def load_pretrained(self, published: Mapping[str, Tensor]) -> None:
        encoder = "text_model"
        names = {"last_norm": f"{encoder}.final_layer_norm", "projection": f"{encoder}.head"}
        weights = convert_layer_weights(published, encoder) | rename_weights(published, names)
        weights["positions"] = published[f"{encoder}.embeddings.position_embedding.weight"]
        self.load_state_dict(weights, assign=True)
