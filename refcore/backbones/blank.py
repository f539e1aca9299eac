"""Detection of images without content, in which an encoder would still find objects."""

from torch import Tensor

_BLOCK_SIZE = 32


def is_blank(pixels: Tensor) -> Tensor:
    """[B]: true for a uniform colour or noise, where no block's mean differs from the global mean."""
    count = pixels.shape[-1] // _BLOCK_SIZE
    blocks = pixels[..., : count * _BLOCK_SIZE, : count * _BLOCK_SIZE]
    blocks = blocks.reshape(-1, 3, count, _BLOCK_SIZE, count, _BLOCK_SIZE).transpose(3, 4)
    values = blocks.reshape(-1, 3, count * count, _BLOCK_SIZE**2).float()
    mean = values.mean(-1, keepdim=True)
    deviation = values.sub_(mean).norm(dim=-1) / _BLOCK_SIZE
    max_contrast = (mean - mean.mean(2, keepdim=True)).abs().amax((1, 2, 3))
    return max_contrast < 0.5 + deviation.amin((1, 2)) / 2
