"""Predictions for phrases about the classes that fine-tuning added."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ppgn.inference.query import Query
from ppgn.inference.runner import ModelRunner
from ppgn.inference.tiling import Tiler, map_to_image
from ppgn.modeling.class_head import ClassHead, Detections, suppress_duplicates
from ppgn.modeling.outputs import ModelOutput, Prediction
from ppgn.results import QueryOutput
from refcore.data.text import singularize
from refcore.heads.proposals import Proposals
from refcore.images.tiles import get_windows
from refcore.pipeline.scene import Scene
from refcore.runtime.devices import inference_context

_MAX_RERANKED = 32


@dataclass(frozen=True)
class ClassPredictor:
    runner: ModelRunner
    tiler: Tiler

    def predict(self, query: Query, counts: tuple[int, ...], rerank: bool) -> QueryOutput | None:
        """None unless the phrase is a class or describes an instance: "the second white pawn"."""
        network = self.runner.network
        heads = network.class_heads
        exact = next((name for name in (query.phrase, query.parsed.text) if name in heads), None)
        name = exact or _find_subject_class(query, heads)
        if name is None or not (detections := self._detect(query.scene, heads[name])):
            return None
        boxes, scores = (part.numpy().copy() for part in detections[name])
        threshold = network.config.calibration.match_threshold
        count = min(_MAX_RERANKED, int((scores >= threshold).sum()))
        if exact or not (count and rerank and network.config.reasoner):
            return _make_output(
                query, boxes[: max(counts)], scores[: max(counts)], threshold, counts
            )
        candidates = query.scene.transform.to_pixels(boxes[:count]).round(2).tolist()
        query = query._replace(boxes=candidates, scores=scores[:count].tolist())
        (ranked,) = self.runner.run(network.heads.rank_instances, [query], ranked=True)
        weights = np.asarray(ranked.output.proposals.scores[ranked.index, :count])
        order = np.argsort(-weights, kind="stable")
        # The class head decides presence, and the reasoner decides which instance is meant.
        scores = scores[order] * weights[order] / weights.max()
        return _make_output(query, boxes[order], scores, threshold, counts)

    def _detect(self, scene: Scene, head: ClassHead) -> dict[str, Detections]:
        """All of the head's classes at once, cached in the scene. Empty if its file has changed."""
        windows = () if head in scene.cache else get_windows(*scene.transform.padded_size)
        if tiles := self.tiler.encode_tiles({scene: windows})[scene].values():
            boxes, probabilities = [], []
            with inference_context(self.runner.device):
                for features, window in tiles:
                    inputs = head.extract_inputs(features)
                    output = head(inputs._replace(features=head.whiten(inputs.features)))
                    mapped, is_truncated = map_to_image(output.boxes, window)
                    boxes.append(mapped.cpu())
                    probabilities.append((output.probabilities * ~is_truncated).cpu())
                scene.cache[head] = {
                    name: suppress_duplicates(torch.cat(boxes), scores)
                    for name, scores in zip(head.names, torch.cat(probabilities).T, strict=True)
                }
        return scene.cache.get(head, {})


def _find_subject_class(query: Query, heads: dict[str, ClassHead]) -> str | None:
    """The longest class name whose words all occur among the subject and its attributes."""
    parts = query.parsed.parts
    if not parts.subject:
        return None
    *modifiers, noun = f"{parts.attributes} {parts.subject}".split()
    nouns = {noun, singularize(noun)}
    matching = (
        name
        for name in heads
        if (words := {*name.split()}) <= {*modifiers, *nouns} and nouns & words
    )
    return max(matching, key=len, default=None)


def _make_output(
    query: Query, boxes: Any, scores: Any, threshold: float, counts: tuple[int, ...]
) -> QueryOutput:
    """From arrays [K,4] and [K], best first."""
    best: Any = np.zeros(1, int)
    score = scores[:1]
    logit = np.log(score + 1e-9) - np.log(1 - score + 1e-9)
    output = ModelOutput(
        Proposals(boxes[None], scores[None], scores[None] >= 0),
        prediction=Prediction(best, boxes[:1], score, score >= threshold, logit, logit),
        box_by_k=boxes[None, [0] * len(counts[1:])] if counts[1:] else None,
    )
    return QueryOutput(output, 0, query.scene.transform, [], None, query.parsed.parts)
