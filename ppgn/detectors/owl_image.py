"""The image encoder of OWL-ViT and OWLv2, with its box, class and objectness heads."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppgn.detectors.base import disable_patches
from ppgn.detectors.owl_config import OwlArchitecture, OwlConfig
from refcore import boxes
from refcore.backbones.base import (
    ImageEncoder,
    ImageEncoderConfig,
    PixelNormalization,
    WeightsSource,
)
from refcore.backbones.blank import is_blank
from refcore.backbones.features import ImageFeatures
from refcore.backbones.transformer import (
    ClipLayer,
    TokenCache,
    convert_layer_weights,
    rename_weights,
)
from refcore.errors import InputError
from refcore.images.transform import Padding
from refcore.runtime import int8
from refcore.runtime.devices import Precision


class OwlImageConfig(OwlConfig, ImageEncoderConfig):
    kind: Literal["owlvit"] = "owlvit"
    scales: ClassVar[int] = 1
    supports_int8: ClassVar[bool] = True

    @property
    def padding(self) -> Padding:
        return "top-left" if self.architecture.family == "owlv2" else super().padding

    def build(self, source: WeightsSource) -> ImageEncoder:
        architecture = self.architecture
        if self.size > architecture.image_size or self.size % architecture.patch_size:
            raise InputError(
                f"{self.name} takes a multiple of {architecture.patch_size} px, of at most {architecture.image_size} px, not image.size={self.size}"
            )
        return source.load_encoder(
            lambda: OwlImageEncoder(architecture), self.pretrained_files[0], packs=True
        )


def _make_hidden_layers(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU())


class OwlImageEncoder(ImageEncoder):
    """An input below the pretraining size is placed in the top left corner of that canvas.

    OWL-ViT was trained on mosaics, in which an image fills only a corner. The corner's own
    position embeddings are far more accurate than interpolated ones.
    """

    frozen = True
    patch_size: int

    def __init__(self, architecture: OwlArchitecture) -> None:
        super().__init__()
        self.architecture, width = architecture, architecture.image_width
        self.channels, self.patch_size = [width], architecture.patch_size
        self.embedding_width = architecture.text_width
        self.normalization = PixelNormalization(
            (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
        )
        self.class_token = nn.Parameter(torch.zeros(width))
        self.positions = nn.Parameter(torch.zeros(1 + architecture.grid_size**2, width))
        self.patches = nn.Sequential(nn.Linear(3 * self.patch_size**2, width, bias=False))
        self.first_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(ClipLayer(width) for _ in range(architecture.image_layers))
        self.last_norm = nn.LayerNorm(width)
        self.merged_norm = nn.LayerNorm(width)
        self.box_hidden = _make_hidden_layers(width)
        self.box_out = nn.Linear(width, 4)
        self.class_embedding = nn.Linear(width, architecture.text_width)
        self.logit_shift = nn.Linear(width, 1)
        self.logit_scale = nn.Linear(width, 1)
        has_objectness = architecture.family == "owlv2"
        self.objectness = (
            _make_hidden_layers(width).append(nn.Linear(width, 1)) if has_objectness else None
        )

    def get_quantizable_modules(self) -> list[nn.Module]:
        return [self.patches, self.layers]

    def set_precision(self, precision: Precision) -> None:
        super().set_precision(precision)
        if precision == "int8" and int8.has_bfloat16():  # int8 would be too coarse for these
            self.box_hidden.bfloat16()
            self.class_embedding.bfloat16()

    def forward(self, pixels: Tensor, memory: TokenCache | None = None) -> ImageFeatures:
        patch, canvas = self.patch_size, self.architecture.grid_size
        grid = pixels.shape[-1] // patch
        dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        pixels = pixels.contiguous()  # interleaved channels make the next operators 5× slower
        patches = self.normalization(pixels).to(dtype).reshape(-1, 3, grid, patch, grid, patch)
        tokens = self.patches(patches.permute(0, 2, 4, 1, 3, 5).flatten(3))  # [B,G,G,D]
        tokens = (tokens + self.positions[1:].view(canvas, canvas, -1)[:grid, :grid]).flatten(1, 2)
        class_token = (self.class_token + self.positions[0]).expand(tokens.shape[0], 1, -1)
        tokens = self.first_norm(torch.cat([class_token, tokens], 1)).to(dtype)
        if memory and memory.changed_indices is not None:
            tokens = tokens[:, memory.changed_indices]
        for layer in self.layers:
            tokens = layer(tokens, memory=memory)
        tokens = self.last_norm((memory.merge(self, tokens) if memory else tokens).float())
        cells = self.merged_norm(tokens[:, 1:] * tokens[:, :1])  # [B,L,D]

        corners = boxes.make_grid(grid, cells)[:, 2:] * (grid / canvas)
        prior = torch.cat([corners, torch.full_like(corners, 1 / canvas)], 1)
        bias = (prior + 1e-4).log() - (1 - prior + 1e-4).log()
        rough = cells.to(self.class_embedding.weight.dtype)
        on_canvas = (self.box_out(self.box_hidden(rough).float()) + bias).sigmoid()
        own = boxes.from_centre_and_size(on_canvas[..., :2], on_canvas[..., 2:]) * (canvas / grid)

        keys = torch.cat(
            [F.normalize(self.class_embedding(rough).float(), dim=-1), self.logit_shift(cells)], -1
        )
        keys = keys * (F.elu(self.logit_scale(cells)) + 1)
        # The detector sees "sky" or "wall" in a blank image, and the heads "the left one".
        keys = disable_patches(keys, is_blank(pixels)[:, None, None])
        objectness = self.objectness(cells)[..., 0] if self.objectness else None
        return ImageFeatures([cells.unflatten(1, (grid, grid))], own.clamp(0, 1), keys, objectness)

    def load_pretrained(self, published: Mapping[str, Tensor]) -> None:
        prefix = f"{self.architecture.family}.vision_model"
        names = {
            "first_norm": f"{prefix}.pre_layernorm",
            "last_norm": f"{prefix}.post_layernorm",
            "merged_norm": "layer_norm",
            "box_hidden.0": "box_head.dense0",
            "box_hidden.2": "box_head.dense1",
            "box_out": "box_head.dense2",
            "class_embedding": "class_head.dense0",
            "logit_shift": "class_head.logit_shift",
            "logit_scale": "class_head.logit_scale",
        } | {f"objectness.{2 * i}": f"objectness_head.dense{i}" for i in range(3)}
        weights = convert_layer_weights(published, prefix, len(self.layers)) | rename_weights(
            published, names
        )
        weights["class_token"] = published[f"{prefix}.embeddings.class_embedding"]
        weights["positions"] = published[f"{prefix}.embeddings.position_embedding.weight"]
        weights["patches.0.weight"] = published[
            f"{prefix}.embeddings.patch_embedding.weight"
        ].flatten(1)
        self.load_state_dict(weights, assign=True)
