"""Operations on nested tensors, and padding."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten


def map_tensors[T](function: Callable[..., Any], tree: T, *others: T) -> T:
    """Apply `function` to each tensor of nested named tuples and lists."""
    return tree_map(
        lambda first, *rest: function(first, *rest) if isinstance(first, Tensor) else first,
        tree,
        *others,
    )


def map_arrays[T](function: Callable[..., Any], tree: T) -> T:
    return tree_map_only(np.ndarray, function, tree)


def concatenate[T](batches: Sequence[T]) -> T:
    return (
        batches[0] if len(batches) == 1 else map_tensors(lambda *parts: torch.cat(parts), *batches)
    )


def pad_rows(rows: Sequence[Sequence[int]], count: int, length: int) -> NDArray[np.int64]:
    array = np.zeros((count, length), dtype=np.int64)
    is_filled = np.arange(length) < np.fromiter(map(len, rows), np.int64)[:, None]
    array[: len(rows)][is_filled] = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    return array


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def next_power_of_two(count: int) -> int:
    """The next power of two: padding to these keeps the shapes few."""
    return 1 << (count - 1).bit_length()


def download[T](tree: T) -> T:
    """Nested tensors as arrays, with one read from a GPU. Integers must be below 2²⁴."""
    leaves, structure = tree_flatten(tree)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not tensors[0].is_cpu:
        packed = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()
        parts = iter(packed.split([tensor.numel() for tensor in tensors]))
        leaves = [
            next(parts).view(leaf.shape).to(leaf.dtype) if isinstance(leaf, Tensor) else leaf
            for leaf in leaves
        ]
    arrays = (leaf.numpy(force=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return tree_unflatten(arrays, structure)
