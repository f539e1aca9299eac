"""The text encoder of OWL-ViT and OWLv2, with a cache of its queries."""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from tokenizers import Tokenizer, models
from torch import Tensor, nn

from ppgn.detectors import spans
from ppgn.detectors.base import RequiredSpans
from ppgn.detectors.owl_config import OwlArchitecture, OwlConfig
from ppgn.detectors.spans import TokenIds
from refcore.backbones.base import PhraseEncoder, PhraseEncoderConfig, WeightsSource
from refcore.backbones.clip_tokenizer import build_clip_tokenizer, build_dummy_tokenizer
from refcore.backbones.features import SPANS, PhraseFeatures, WordTokens, gather_last_word
from refcore.backbones.transformer import ClipLayer, convert_layer_weights, rename_weights
from refcore.io import hub
from refcore.runtime.devices import Precision, upload
from refcore.tensors import next_power_of_two, pad_rows, round_up

TREE_TOKENS = 128
QUERY_CACHE_SIZE = 50_000
_QUERIES_PER_FILE = 8192


class OwlPhraseConfig(OwlConfig, PhraseEncoderConfig):
    kind: Literal["owlvit"] = "owlvit"
    spans: int = Field(default=SPANS, ge=1, le=SPANS)  # queries for each word

    def build(self, source: WeightsSource) -> PhraseEncoder:
        (published,) = self.pretrained_files
        encoder = source.load_encoder(
            lambda: TextTransformer(self.architecture), published, packs=True
        )
        if source.weights == "random":
            return OwlPhraseEncoder(encoder, build_dummy_tokenizer(), self.spans)
        files = [source.get_file(published, name) for name in ("vocab.json", "merges.txt")]
        with hub.wrap_read_errors(files[0].parent):
            pairs = models.BPE.from_file(*map(str, files), end_of_word_suffix="</w>")
        return OwlPhraseEncoder(encoder, build_clip_tokenizer(pairs), self.spans)


class TextTransformer(nn.Module):
    def __init__(self, architecture: OwlArchitecture) -> None:
        super().__init__()
        self.family, width = architecture.family, architecture.text_width
        self.embedding = nn.Parameter(torch.empty(spans.END + 1, width).uniform_(-0.03, 0.03))
        self.positions = nn.Parameter(torch.zeros(spans.POSITIONS, width))
        self.layers = nn.ModuleList(ClipLayer(width) for _ in range(architecture.text_layers))
        self.last_norm = nn.LayerNorm(width)
        self.projection = nn.Linear(width, width, bias=False)
        # Rounding to integers magnifies the last bit of a sum, which depends on the batch.
        self.exact = False

    def get_quantizable_modules(self) -> list[nn.Module]:
        return [self]

    def forward(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Prefix trees [C,P] -> [C,P,E]; a query's unit vector stands at its END token."""
        nodes = torch.arange(tokens.shape[1], device=tokens.device)
        reach = ((parents[..., None] == nodes) | (nodes[:, None] == nodes)).float()
        for _ in range(4):  # each squaring doubles the generations reached, up to 16
            reach = (reach @ reach).clamp(max=1)
        hidden = F.embedding(tokens, self.embedding) + F.embedding(
            reach.sum(-1).long() - 1, self.positions
        )
        visible = reach[:, None] > 0
        for layer in self.layers:
            hidden = layer(hidden, visible, self.exact)
        return F.normalize(self.projection(self.last_norm(hidden)).float(), dim=-1)

    def embed_words(self, tokens: Tensor) -> WordTokens:
        """From each word's tokens [N,T,P], padded with zeros."""
        embeddings = (F.embedding(tokens, self.embedding) * (tokens > 0)[..., None]).float().sum(2)
        ids = (tokens * tokens * tokens).sum(2)
        return WordTokens(embeddings, ids > 0, ids)

    def load_pretrained(self, published: Mapping[str, Tensor]) -> None:
        encoder = f"{self.family}.text_model"
        names = {
            "last_norm": f"{encoder}.final_layer_norm",
            "projection": f"{self.family}.text_projection",
        }
        weights = convert_layer_weights(published, encoder, len(self.layers)) | rename_weights(
            published, names
        )
        weights["embedding"] = published[f"{encoder}.embeddings.token_embedding.weight"]
        weights["positions"] = published[f"{encoder}.embeddings.position_embedding.weight"]
        self.load_state_dict(weights, assign=True)


def make_phrase_features(queries: Tensor, mask: Tensor) -> PhraseFeatures:
    """From unit vectors [N,T,SPANS,E]. Words and sentence are scaled to unit variance."""
    scale = queries.shape[-1] ** 0.5
    return PhraseFeatures(
        queries[:, :, 0] * scale,
        mask,
        gather_last_word(queries[:, :, -1], mask) * scale,
        queries,
    )


class OwlPhraseEncoder(PhraseEncoder):
    frozen = True

    def __init__(self, encoder: TextTransformer, tokenizer: Tokenizer, span_count: int) -> None:
        super().__init__()
        self.transformer, self.width = encoder, encoder.embedding.shape[1]
        self.splitter = spans.SpanSplitter(tokenizer, span_count)
        self.run_transformer: Callable[[Tensor, Tensor], Tensor] = encoder.__call__
        self._lock = threading.RLock()
        self.clear_cache()

    def get_quantizable_modules(self) -> list[nn.Module]:
        return self.transformer.get_quantizable_modules()

    def set_precision(self, precision: Precision) -> None:
        super().set_precision(precision)
        self.transformer.exact = precision == "int8"

    def encode(
        self, phrases: Sequence[str], multiple: int = 1, required: RequiredSpans | None = None
    ) -> PhraseFeatures:
        by_phrase = self._split(phrases, required)
        length = round_up(max(map(len, by_phrase)) // SPANS, multiple)
        with self._lock:
            table = self._cache_queries(set(itertools.chain.from_iterable(by_phrase)))
            slots = [list(map(self._slots.__getitem__, queries)) for queries in by_phrase]
            index = upload(pad_rows(slots, len(slots), length * SPANS), table.device)
            index = index.view(-1, length, SPANS)
            return make_phrase_features(F.embedding(index, table), index[..., 0] > 0)

    def _split(
        self, phrases: Sequence[str], required: RequiredSpans | None
    ) -> list[list[TokenIds]]:
        return list(map(self.splitter.split, phrases, required or itertools.repeat(())))

    def upload_tokens(self, phrases: Sequence[str], multiple: int = 1) -> Tensor:
        """Each word's tokens [N,T,P]. T and P are padded to a multiple of `multiple`."""
        words = [
            [piece for word in text.split() for piece in self.splitter.pieces(word)]
            for text in phrases
        ]
        length = round_up(max(map(len, words)), multiple)
        rows = [piece for pieces in words for piece in [*pieces, *[()] * (length - len(pieces))]]
        tokens = pad_rows(rows, len(rows), round_up(max(map(len, rows)), multiple))
        return upload(tokens, self.transformer.embedding.device).view(len(words), length, -1)

    def tokenize(self, phrase: str) -> list[str]:
        return [word for word in phrase.split() for _ in self.splitter.pieces(word)]

    def clear_cache(self, capacity: int = QUERY_CACHE_SIZE) -> None:
        """Empty the cache of queries, and set its capacity."""
        with self._lock:
            self._capacity = capacity
            self._slots: dict[TokenIds, int] = {(): 0}  # slot 0 is padding
            self._table: Tensor | None = None

    def precompute(
        self,
        phrases: Sequence[str],
        cached: Callable[..., Any],
        required: RequiredSpans | None = None,
    ) -> None:
        """Grow the cache, so that it also holds the queries of all these phrases."""
        queries = set(itertools.chain.from_iterable(self._split(phrases, required)))
        new = sorted(queries - self._slots.keys())
        existing = self._get_table()[: len(self._slots)]
        self._capacity, self._table = self._capacity + len(new), None
        self._get_table()[: len(existing)] = existing
        for part, vectors in cached(self, self.embed, new, _QUERIES_PER_FILE):
            self.add_to_cache(part, vectors)

    def add_to_cache(self, queries: Sequence[TokenIds], vectors: Tensor) -> None:
        """Store the vectors of queries that are not cached yet."""
        first = len(self._slots)
        self._get_table()[first : first + len(queries)] = vectors
        self._slots.update(zip(queries, itertools.count(first)))

    @torch.no_grad()
    def embed(self, queries: Iterable[TokenIds]) -> Tensor:
        """Unit vectors [Q,E] of queries, which run fastest when sorted."""
        device = self.transformer.embedding.device
        on_cpu = device.type == "cpu"  # which gains nothing from batches, and pays for padding
        trees = spans.build_prefix_trees(queries, TREE_TOKENS)
        vectors = []
        while batch := list(itertools.islice(trees, 1 if on_cpu else 64)):
            count = next_power_of_two(len(batch))
            length = len(batch[0].tokens) if on_cpu else TREE_TOKENS
            tokens = upload(pad_rows([tree.tokens for tree in batch], count, length), device)
            parents = upload(pad_rows([tree.parents for tree in batch], count, length), device)
            ends = [row * length + end for row, tree in enumerate(batch) for end in tree.ends]
            vectors.append(
                self.run_transformer(tokens, parents).flatten(0, 1)[upload(ends, device)]
            )
        return torch.cat(vectors)

    def _cache_queries(self, queries: set[TokenIds]) -> Tensor:
        if len(self._slots) + sum(query not in self._slots for query in queries) > self._capacity:
            self.clear_cache(max(self._capacity, len(queries) + 1))
        if new := sorted(query for query in queries if query not in self._slots):
            self.add_to_cache(new, self.embed(new))
        return self._get_table()

    def _get_table(self) -> Tensor:
        if self._table is None:
            with torch.inference_mode(False):  # training may use what inference cached
                self._table = torch.empty(
                    self._capacity, self.width, device=self.transformer.embedding.device
                )
                self._table[0] = 0
        return self._table
