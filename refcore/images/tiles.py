"""Overlapping tiles of an image, for detecting small objects at a higher resolution."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_STRIP_ASPECT_RATIO = 2.2  # from which resizing an image to a square loses objects
_MAX_STRIP_TILES = 12
_OVERLAP = 0.3  # of a tile with the next
_MIN_SIDE_2X2, _MIN_SIDE_3X3 = 1200, 2400  # pixels along the longer side

Window = tuple[float, float, float, float]  # x1, y1, x2, y2 in 0..1
Windows = tuple[Window, ...]
WHOLE_IMAGE: Window = 0, 0, 1, 1


class Tile(NamedTuple):
    pixels: Tensor  # [3,S,S] uint8
    window: Tensor  # [4] in 0..1


def get_grid_size(width: int, height: int, dense: bool = False) -> tuple[int, int]:
    """Column and row counts. `dense` selects the finer grid for many small objects."""
    longer, shorter = max(width, height), min(width, height)
    if longer / shorter >= _STRIP_ASPECT_RATIO:
        strip_tiles = min(_MAX_STRIP_TILES, math.ceil(longer / shorter * 1.15))
        grid = (strip_tiles * (1 + dense), 1 + dense)
        return grid if width > height else grid[::-1]
    count = 1 + (longer >= _MIN_SIDE_2X2) + (longer >= _MIN_SIDE_3X3) + 2 * dense
    return count, count


def get_required_size(
    width: int, height: int, side: int, window: Window | None = None
) -> tuple[int, int]:
    """The image's size beyond which a tile of `side` pixels gains no detail."""
    x1, y1, x2, y2 = window or get_windows(width, height)[0]
    return min(width, round(side / (x2 - x1))), min(height, round(side / (y2 - y1)))


@functools.lru_cache(256)
def get_windows(width: int, height: int, dense: bool = False) -> Windows:
    """The tiles and, except for a strip or the dense grid, the whole image."""
    columns, rows = get_grid_size(width, height, dense)
    x_extent, y_extent = map(_get_tile_extent, (columns, rows))
    xs, ys = np.linspace(0, 1 - x_extent, columns), np.linspace(0, 1 - y_extent, rows)
    windows = [(x, y, x + x_extent, y + y_extent) for y in ys.tolist() for x in xs.tolist()]
    return (*windows, *[WHOLE_IMAGE] * (columns == rows > 1 and not dense))


def cover_boxes(windows: Windows, boxes: Any) -> Windows:
    """Few of `windows`, so that each of `boxes` [N,4] lies in one, or overlaps it most."""
    corners = np.array(windows)
    low, high = np.maximum(boxes[:, None], corners), np.minimum(boxes[:, None], corners)
    overlaps = (high[..., 2:] - low[..., :2] + 1e-6).clip(min=0).prod(-1)  # [N,W]
    is_inside, indices = overlaps >= overlaps.max(1, keepdims=True), []
    while len(is_inside):
        indices.append(is_inside.sum(0).argmax())
        is_inside = is_inside[~is_inside[:, indices[-1]]]
    return tuple(windows[index] for index in sorted(indices))


def crop_tile(image: Image.Image, window: Any, side: int) -> Tile:
    window = np.clip(window, 0, 1)
    resized = image.resize((side, side), Image.Resampling.BICUBIC, tuple(window * (image.size * 2)))
    return Tile(torch.from_numpy(np.array(resized)).permute(2, 0, 1), torch.tensor(window).float())


def _get_tile_extent(count: int) -> float:
    return 1 / (count - (count - 1) * _OVERLAP)
