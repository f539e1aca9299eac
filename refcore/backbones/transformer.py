"""The transformer that both of OWL-ViT's encoders and SigLIP's use, and the reading of its published weights.

It is written out here because the encoders need position and mask inputs that the transformers
package does not expose, and because importing that package takes longer than a whole `locate`.
A test holds the two to the same numbers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refcore.runtime import int8
from refcore.runtime.int8 import apply_in_place

HEAD_WIDTH = 64
LAYERS = 12
_PUBLISHED_NAMES = {
    "attention_norm": "layer_norm1",
    "attention_out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
}


@dataclass
class TokenCache:
    """What a pass over one image leaves, from which a pass over a like image takes its unchanged tokens."""

    tokens: dict[nn.Module, Tensor] = field(default_factory=dict)
    changed_indices: Tensor | None = (
        None  # the indices of the tokens to compute; None while recording
    )

    def for_changed_patches(self, changed: Tensor) -> "TokenCache":
        """Those patches, and the class token before them."""
        return TokenCache(self.tokens, F.pad(changed, (1, 0), value=True).nonzero()[:, 0])

    def merge(self, owner: nn.Module, computed: Tensor) -> Tensor:
        """[1,fresh,...] -> [1,P,...]."""
        if self.changed_indices is None:
            return self.tokens.setdefault(owner, computed)
        return self.tokens[owner].index_copy(1, self.changed_indices, computed)


class ClipLayer(nn.Module):
    def __init__(self, width: int, quick: bool = True, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.quick = quick
        self.attention_norm = nn.LayerNorm(width, epsilon)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, epsilon)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(
        self,
        tokens: Tensor,
        visible: Tensor | None = None,
        exact: bool = False,
        memory: TokenCache | None = None,
    ) -> Tensor:
        """`tokens` [B,P,D]; `visible` [B,1,P,P]; `exact` computes attention in float64."""
        heads = apply_in_place(self.attention_in, self.attention_norm(tokens)).unflatten(
            -1, (3, -1, HEAD_WIDTH)
        )
        is_rough = (
            not exact
            and visible is None
            and isinstance(self.attention_in, int8.Int8Linear)
            and int8.has_bfloat16()
        )
        heads = heads.double() if exact else heads.bfloat16() if is_rough else heads
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        if memory:
            _, key, value = memory.merge(self, heads).permute(2, 0, 3, 1, 4)
        if (
            is_rough
        ):  # beside int8 it adds no error, and it takes under half the time of torch's own
            query, key, value = (part.contiguous() for part in (query, key, value))
            attended = ((query * HEAD_WIDTH**-0.5) @ key.mT).softmax(-1) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value, visible)
        tokens = tokens + apply_in_place(
            self.attention_out,
            attended.transpose(1, 2)
            .to(tokens.dtype, memory_format=torch.contiguous_format)
            .flatten(2),
        )
        hidden = apply_in_place(self.mlp_in, self.mlp_norm(tokens))
        if not self.quick:  # GELU's tanh form as a sigmoid, which is twice as fast as torch's own
            gate = hidden.square().mul_(0.0713548).add_(1.5957691).mul_(hidden).sigmoid_()
            return tokens + apply_in_place(self.mlp_out, gate.mul_(hidden))
        hidden.mul_(1.702)  # "quick GELU" is x·σ(1.702x)
        return tokens + apply_in_place(self.mlp_out, F.silu(hidden, inplace=True).mul_(1 / 1.702))


def rename_weights(published: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """The weights and biases of the modules in `names`, which maps ours to the publisher's."""
    return {
        f"{own_name}.{kind}": published[f"{published_name}.{kind}"]
        for own_name, published_name in names.items()
        for kind in ("weight", "bias")
        if f"{published_name}.{kind}" in published
    }


def convert_layer_weights(
    published: Mapping[str, Tensor], prefix: str, count: int = LAYERS
) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for index in range(count):
        own_name, published_name = f"layers.{index}.", f"{prefix}.encoder.layers.{index}."
        weights |= rename_weights(
            published, {own_name + a: published_name + b for a, b in _PUBLISHED_NAMES.items()}
        )
        for kind in ("weight", "bias"):
            parts = [published[f"{published_name}self_attn.{part}_proj.{kind}"] for part in "qkv"]
            weights[f"{own_name}attention_in.{kind}"] = torch.cat(parts)
    return weights
