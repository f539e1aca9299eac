"""Box arithmetic. Boxes are [..., 4] as x1, y1, x2, y2 unless a name says otherwise."""

from typing import NamedTuple

import torch
from torch import Tensor

IOU_THRESHOLD = 0.5  # minimum IoU of a correct box
EPSILON = 1e-9
GEOMETRY_WIDTH = 9
OFFSET_WIDTH = 10


def get_centre(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_size(boxes: Tensor) -> Tensor:
    """Also of an array, like `get_area`."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0)


def get_area(boxes: Tensor) -> Tensor:
    sides = get_size(boxes)
    return sides[..., 0] * sides[..., 1]


def get_log_area(boxes: Tensor) -> Tensor:
    return (get_area(boxes) + 1e-4).log()


def from_centre_and_size(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def flip_horizontally(boxes: Tensor) -> Tensor:
    """Flip boxes in 0..1 from left to right."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([1 - x2, y1, 1 - x1, y2], -1)


def gather(boxes: Tensor, index: Tensor) -> Tensor:
    """[N,A,4] and [N,K] -> [N,K,4]."""
    return boxes.gather(1, index[..., None].expand(-1, -1, 4))


def pairwise_intersection(first: Tensor, second: Tensor) -> Tensor:
    """[...,K,4] and [...,L,4] -> [...,K,L]."""
    rank = max(first.ndim, second.ndim)
    # By coordinate, so that loops vectorize.
    a = first[(None,) * (rank - first.ndim)].movedim(-1, 0).contiguous()[..., :, None]
    b = second[(None,) * (rank - second.ndim)].movedim(-1, 0).contiguous()[..., None, :]
    sides = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0)
    return sides[0] * sides[1]


def pairwise_iou(first: Tensor, second: Tensor, intersection: Tensor | None = None) -> Tensor:
    """[...,K,4] and [...,L,4] -> [...,K,L]. `intersection` may be passed if already computed."""
    if intersection is None:
        intersection = pairwise_intersection(first, second)
    return intersection / (
        (get_area(first) + EPSILON)[..., :, None] + get_area(second)[..., None, :] - intersection
    )


class Overlaps(NamedTuple):
    """Of K boxes with L others: [...,K,L] each."""

    iou: Tensor
    inside: Tensor  # the fraction of the box that lies in the other
    contains: Tensor  # the fraction of the other that lies in the box


def compute_overlaps(first: Tensor, second: Tensor) -> Overlaps:
    intersection = pairwise_intersection(first, second)
    first_area = get_area(first) + EPSILON
    second_area = first_area if second is first else get_area(second) + EPSILON
    first_area, second_area = first_area[..., :, None], second_area[..., None, :]
    union = first_area + second_area - intersection
    return Overlaps(intersection / union, intersection / first_area, intersection / second_area)


def encode_geometry(boxes: Tensor) -> Tensor:
    """Corners, centre, size and root area of boxes in 0..1, zero-centred: [..., GEOMETRY_WIDTH]."""
    extent = get_area(boxes).sqrt()[..., None]
    return torch.cat([boxes, get_centre(boxes), get_size(boxes), extent], -1) * 4 - 2


def encode_offsets(boxes: Tensor, others: Tensor) -> Tensor:
    """Geometry of `others` relative to each box: [N,K,4], [N,C,4] -> [N,K,C,OFFSET_WIDTH].

    The first five are MAttNet's (corners from the box's centre in units of its size, and the
    ratio of areas), compressed, since a proposal may be tiny.
    """
    size = (get_size(boxes) + 1e-3)[:, :, None]
    centre = get_centre(boxes)[:, :, None]
    corners = (others[:, None] - centre.repeat(1, 1, 1, 2)) / size.repeat(1, 1, 1, 2)
    area, other_area = get_area(boxes)[:, :, None] + 1e-6, get_area(others)[:, None] + 1e-6
    intersection = pairwise_intersection(boxes, others)
    ratios = [(other_area / area).log() / 2, intersection / area, intersection / other_area]
    shift = (get_centre(others)[:, None] - centre) * 4
    return torch.cat(
        [
            (corners / 2).tanh() * 2,
            torch.stack(ratios, -1),
            shift,
            shift.norm(dim=-1, keepdim=True),
        ],
        -1,
    )


def make_grid(grid: int, like: Tensor) -> Tensor:
    """The cells of a square grid as boxes in 0..1, row by row: [grid², 4]."""
    edges = torch.arange(grid, device=like.device, dtype=torch.float32)
    y, x = torch.meshgrid(edges, edges, indexing="ij")
    return torch.stack([x, y, x + 1, y + 1], -1).view(-1, 4) / grid


def compute_pooling_weights(boxes: Tensor, grid: int) -> Tensor:
    """[...,4] -> weights [...,G²] of the grid's cells in each box, which sum to 1.

    A box's corners mostly contain background, so its centre is weighted more.
    """
    edges = torch.arange(grid, device=boxes.device) / grid
    low, high = boxes[..., :2, None], boxes[..., 2:, None]
    covered = (torch.minimum(high, edges + 1 / grid) - torch.maximum(low, edges)).clamp(min=0)
    off_centre = (edges + 0.5 / grid - get_centre(boxes)[..., None]) / (high - low + 0.02)
    weights = (covered + 1e-6) * (-4 * off_centre.square()).clamp(min=-20).exp()
    x_weights, y_weights = (weights / weights.sum(-1, keepdim=True)).unbind(-2)
    return (y_weights[..., :, None] * x_weights[..., None, :]).flatten(-2)


def enclose(boxes: Tensor, mask: Tensor) -> Tensor:
    """The box [N,4] that encloses the `boxes` [N,L,4] selected by `mask` [N,L]."""
    outward = torch.cat([-boxes[..., :2], boxes[..., 2:]], -1)
    extent = outward.masked_fill(~mask[..., None], -1).amax(1)
    return torch.cat([-extent[:, :2], extent[:, 2:]], -1)
