"""Merges lists of matches, and lets the best of several class names take an object."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ppgn.modeling.outputs import ModelOutput
from ppgn.results import QueryOutput
from refcore import boxes
from refcore.heads.proposals import Proposals

_SAME_OBJECT_IOU = 0.7
_MIN_SCORE = 0.02  # below it, a match neither suppresses nor is suppressed
_CHUNK_SIZE = 128
_MAX_PRIOR_RATIO = 10
_MAX_EXPECTED_NAMES = 10  # up to which a name scores as it does alone


def get_matches(output: QueryOutput) -> tuple[Any, Any]:
    """The arrays of boxes [K,4] and scores [K]. The scores are a view, and 0 at the padding."""
    proposals = output.output.proposals
    return proposals.boxes[output.index], proposals.scores[output.index]


def merge_matches(first: tuple[Any, Any], second: QueryOutput, max_score: float = 1) -> QueryOutput:
    """The boxes and scores of `first`, and those of `second` that are other objects."""
    corners, scores = get_matches(second)
    iou = boxes.pairwise_iou(torch.from_numpy(corners), torch.from_numpy(first[0])).numpy()
    is_new = second.output.proposals.valid[second.index] & (iou < boxes.IOU_THRESHOLD).all(1)
    corners = np.concatenate([first[0], corners[is_new]])
    scores = np.concatenate([first[1], np.minimum(scores[is_new], max_score)])
    arrays: Any = corners[None], scores[None], scores[None] >= 0
    return replace(second, output=ModelOutput(Proposals(*arrays)), index=0)


def get_prior_ratio(name_count: int) -> float:
    """The more names are sought in one image, the less probable each is, by this ratio of odds."""
    return min(max(1, name_count / _MAX_EXPECTED_NAMES), _MAX_PRIOR_RATIO)


def divide_odds(output: QueryOutput, ratio: float) -> None:
    """Those of the name's presence, for which its best match stands."""
    if ratio > 1:
        scores = get_matches(output)[1]
        scores /= ratio + (1 - ratio) * scores.max(initial=0)


def suppress_across_classes(outputs: Sequence[QueryOutput]) -> None:
    """Among one image's matches, multiply a score by 1 − that of a better name for its box.

    A part has another box, and a description ("red car") is no class name, so neither competes.
    """
    named = [output for output in outputs if output.parts.is_bare]
    if len(named) < 2:
        return
    class_ids: dict[str, int] = {}
    rows = [
        (
            corners[indices],
            scores,
            indices,
            class_ids.setdefault(output.parts.subject, len(class_ids)),
        )
        for output in named
        for corners, scores in [get_matches(output)]
        if len(indices := (scores > _MIN_SCORE).nonzero()[0])
    ]
    if not rows:
        return
    corners = torch.from_numpy(np.concatenate([row[0] for row in rows]))
    before = np.concatenate([scores[indices] for _, scores, indices, _ in rows])
    classes = np.repeat([row[3] for row in rows], [len(row[2]) for row in rows])
    order, after = np.argsort(-before), before.copy()
    for start in range(0, len(order), _CHUNK_SIZE):
        chunk, rivals = order[start : start + _CHUNK_SIZE], order[: start + _CHUNK_SIZE]
        iou = boxes.pairwise_iou(corners[chunk], corners[rivals]).numpy()
        is_rival = (iou >= _SAME_OBJECT_IOU) & (classes[rivals] != classes[chunk, None])
        is_better = is_rival & (before[rivals] > before[chunk, None])
        after[chunk] *= 1 - (is_better * before[rivals]).max(1)
    ends = itertools.accumulate(len(row[2]) for row in rows)
    for (_, scores, indices, _), end in zip(rows, ends, strict=True):
        scores[indices] = after[end - len(indices) : end]
