"""SigLIP 2's image encoder, alone or beside OWL-ViT's. It has no boxes, but knows appearance well."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refcore import boxes
from refcore.backbones.base import ImageEncoder, ImageEncoderConfig, PretrainedFiles, WeightsSource
from refcore.backbones.blank import is_blank
from refcore.backbones.features import ImageFeatures
from refcore.backbones.transformer import (
    HEAD_WIDTH,
    LAYERS,
    ClipLayer,
    convert_layer_weights,
    rename_weights,
)
from refcore.runtime import int8
from refcore.runtime.devices import Precision

SIGLIP = PretrainedFiles(
    "siglip",
    "google/siglip2-base-patch16-224",
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    ("model.safetensors", "tokenizer.json"),
)
PATCH, GRID, WIDTH = 16, 14, 768
EPSILON = 1e-6


class SiglipImageConfig(ImageEncoderConfig):
    kind: Literal["siglip"] = "siglip"
    supports_int8: ClassVar[bool] = True

    @property
    def pretrained_files(self) -> tuple[PretrainedFiles, ...]:
        return (SIGLIP,)

    def build(self, source: WeightsSource) -> ImageEncoder:
        return source.load_encoder(SiglipImageEncoder, SIGLIP, packs=True)


class SiglipImageEncoder(ImageEncoder):
    """The published head pools all patches into one vector. Here it also takes each patch alone,
    and the patches within each of any boxes, which puts these into the space of its texts."""

    frozen = True
    siglip_width = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.channels = []
        self.patches = nn.Linear(3 * PATCH**2, WIDTH)
        self.positions = nn.Parameter(torch.zeros(GRID**2, WIDTH))
        self.layers = nn.ModuleList(
            ClipLayer(WIDTH, quick=False, epsilon=EPSILON) for _ in range(LAYERS)
        )
        self.last_norm = nn.LayerNorm(WIDTH, EPSILON)
        self.probe = nn.Parameter(torch.zeros(WIDTH // HEAD_WIDTH, WIDTH))  # query · key weights
        self.value = nn.Linear(WIDTH, WIDTH)
        self.value_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH, EPSILON),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU("tanh"),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def get_quantizable_modules(self) -> list[nn.Module]:
        parts = [part for layer in self.layers for part in layer.children()]
        # The last layers' hidden values have outliers, beside which int8 rounds the rest away.
        sensitive = [layer.mlp_out for layer in self.layers[-3:]]
        return [part for part in parts if part not in sensitive]

    def set_precision(self, precision: Precision) -> None:
        self.precision = precision
        if precision == "bfloat16":
            self.layers.to(torch.bfloat16)
        elif precision == "int8":
            int8.quantize_layers(self, self.get_quantizable_modules())

    def forward(self, pixels: Tensor, regions: Tensor | None = None) -> ImageFeatures:
        """Unit vectors, or zeros for a blank image. `regions` are boxes [B,L,4]."""
        values, attention, weighted = self._pool_tokens(pixels)
        has_content = ~is_blank(pixels)[:, None, None]
        vectors = (
            self._head(torch.cat([weighted.sum(1).flatten(1)[:, None], values], 1)) * has_content
        )
        features = ImageFeatures(
            [], patches=vectors[:, 1:].unflatten(1, (GRID, GRID)), summary=vectors[:, 0]
        )
        if regions is None:
            return features
        windows = boxes.compute_pooling_weights(regions, GRID).clamp(min=1e-9)  # [B,L,GRID²]
        pooled = (windows @ weighted.flatten(2)).unflatten(-1, (-1, HEAD_WIDTH))
        pooled = pooled / (windows @ attention[..., 0])[..., None]
        return features._replace(regions=self._head(pooled.flatten(2)) * has_content)

    def embed_images(self, pixels: Tensor) -> Tensor:
        """`forward`'s summary [B,S] alone."""
        return self._head(self._pool_tokens(pixels)[2].sum(1).flatten(1))

    def _pool_tokens(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The values and attention of the pooling head, and their product."""
        dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        small = F.interpolate(pixels.float(), PATCH * GRID, mode="bilinear", antialias=True)
        patches = (small / 127.5 - 1).reshape(-1, 3, GRID, PATCH, GRID, PATCH)
        tokens = self.patches(patches.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2))
        tokens = (tokens + self.positions).to(dtype)
        for layer in self.layers:
            tokens = layer(tokens)
        tokens = self.last_norm(tokens.float())
        values = self.value(tokens)
        attention = (tokens @ self.probe.T).softmax(1)[..., None]  # [B,GRID²,heads,1]
        weighted = attention * values.unflatten(-1, (-1, HEAD_WIDTH))
        return values, attention, weighted

    def _head(self, pooled: Tensor) -> Tensor:
        values = self.value_out(pooled)
        return F.normalize(values + self.mlp(values), dim=-1)

    def load_pretrained(self, published: Mapping[str, Tensor]) -> None:
        prefix = "vision_model"
        names = {
            "patches": f"{prefix}.embeddings.patch_embedding",
            "last_norm": f"{prefix}.post_layernorm",
            "value_out": f"{prefix}.head.attention.out_proj",
            "mlp.0": f"{prefix}.head.layernorm",
            "mlp.1": f"{prefix}.head.mlp.fc1",
            "mlp.3": f"{prefix}.head.mlp.fc2",
        }
        weights = convert_layer_weights(published, prefix) | rename_weights(published, names)
        weights["patches.weight"] = weights["patches.weight"].flatten(1)
        weights["positions"] = published[f"{prefix}.embeddings.position_embedding.weight"]
        matrices = published[f"{prefix}.head.attention.in_proj_weight"].chunk(
            3
        )  # query, key, value
        biases = published[f"{prefix}.head.attention.in_proj_bias"].chunk(3)
        query = F.linear(published[f"{prefix}.head.probe"].flatten(), matrices[0], biases[0])
        by_head = (query[:, None] * matrices[1]).unflatten(0, (-1, HEAD_WIDTH)).sum(1)
        weights |= {
            "probe": by_head / HEAD_WIDTH**0.5,
            "value.weight": matrices[2],
            "value.bias": biases[2],
        }
        self.load_state_dict(weights, assign=True)
