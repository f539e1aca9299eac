"""Routes queries to the model, with one method for each task."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ppgn.inference.batching import BatchSampler
from ppgn.inference.class_predictor import ClassPredictor
from ppgn.inference.crops import CropRescorer
from ppgn.inference.match_finder import MatchFinder
from ppgn.inference.parsing import PhraseParser
from ppgn.inference.query import Query
from ppgn.inference.runner import Forward, ModelRunner
from ppgn.inference.suppression import (
    divide_odds,
    get_prior_ratio,
    merge_matches,
    suppress_across_classes,
)
from ppgn.inference.tiling import Tiler
from ppgn.inference.views import ViewSelector
from ppgn.modeling.network import Network
from ppgn.modeling.parts import is_singular_description
from ppgn.modeling.reasoning_heads import ReasoningHeads
from ppgn.results import QueryOutput
from refcore.data.text import normalize_phrase
from refcore.errors import InputError
from refcore.pipeline.image_pipeline import ImagePipeline
from refcore.pipeline.scene import Scene
from refcore.runtime.devices import device_context

Outputs = list[QueryOutput]


class Predictor:
    def __init__(self, network: Network, device: torch.device, is_final: bool = True) -> None:
        """`network` is on `device`, in evaluation mode and in its final precision.

        Unless its weights are final, nothing that depends on the trained ones is cached.
        """
        self.network, self.device, detector = network, device, network.detector
        self.pipeline = ImagePipeline(network.image_encoder, network.config.image, device)
        self.parser = PhraseParser(network, self.pipeline.limits, device)
        self.runner = ModelRunner(network, BatchSampler(self.pipeline.limits), device, is_final)
        self.tiler = Tiler(self.pipeline, detector.tile_size) if detector else None
        self.views = ViewSelector(network, self.pipeline, self.tiler)
        reasoner = network.config.reasoner
        self.crops = CropRescorer(network, self.pipeline) if reasoner and reasoner.crops else None
        if reasoner:
            with device_context(device), torch.no_grad():
                network.heads.embed_vocabulary(detector)

    def encode(
        self, images: Sequence[Any], phrases: Sequence[Sequence[str]], lists_matches: bool = False
    ) -> list[Scene | InputError]:
        """Each image at the input size that its first phrase needs, so that none is wasted."""
        parse = self.parser.parse_as_members if lists_matches else self.parser.parse
        all_phrases = [phrase for group in phrases for phrase in group]
        parsed = dict(zip(all_phrases, parse(all_phrases), strict=True))
        classes = self.network.class_heads
        sizes = [
            self.views.get_input_size(parsed[group[0]], lists_matches or group[0] in classes)
            if group
            else self.network.config.image.size
            for group in phrases
        ]
        return self.pipeline.encode(images, sizes)

    def make_queries(
        self, image: Any, phrases: Sequence[str], lists_matches: bool = False
    ) -> tuple[Scene, list[Query]]:
        """For one image, and phrases as the user wrote them."""
        normalized = [normalize_phrase(phrase) for phrase in phrases]
        (scene,) = self.encode([image], [normalized], lists_matches)
        if isinstance(scene, InputError):
            raise scene
        return scene, [Query(scene, *texts) for texts in zip(normalized, phrases, strict=True)]

    def predict(self, queries: Sequence[Query], k: int, ks: Sequence[int] = ()) -> Outputs:
        """The best box among `k` proposals, and among each of `ks`."""
        run = functools.partial(self._decide, self.network.heads.predict, (k, *ks))
        return self._route_classes(self._parse(queries), run, (k, *ks))

    def generate(self, queries: Sequence[Query], k: int) -> Outputs:
        """Stage 1's proposals."""

        def run(queries: list[Query]) -> Outputs:
            return self.run_adaptively(self.network.heads.generate, (k,), False, queries)[1]

        return self._route_classes(self._parse(queries), run, (k,), rerank=False)

    def rank(self, queries: Sequence[Query]) -> Outputs:
        """The best of each query's own boxes."""
        return self._decide(self.network.heads.rank, (), self._parse(queries))

    def detect(self, queries: Sequence[Query], k: int, is_exhaustive: bool = False) -> Outputs:
        """Every match, up to `k` for each query. `is_exhaustive` searches every tile."""
        parsed = self._parse(queries, as_members=True)
        return self._route_classes(parsed, functools.partial(self._detect, k, is_exhaustive), (k,))

    def detect_for_redaction(self, queries: Sequence[Query], k: int) -> Outputs:
        singular = self.predict_singular(queries)
        plural = [query for index, query in enumerate(queries) if index not in singular]
        others = iter(self.detect(plural, k, is_exhaustive=True))
        return [singular.get(index) or next(others) for index in range(len(queries))]

    def predict_singular(self, queries: Sequence[Query]) -> dict[int, QueryOutput]:
        """The one match of each singular description, by query index."""
        parsed = self._parse(queries)
        indices = [
            i for i, q in enumerate(parsed) if is_singular_description(q.raw_text, q.parsed.parts)
        ]
        first = self.views.select_first_views([parsed[index] for index in indices])
        outputs = self.predict(self.views.add_all_tiles(first), self.network.config.k)
        return {index: output.as_matches() for index, output in zip(indices, outputs, strict=True)}

    def _parse(self, queries: Sequence[Query], as_members: bool = False) -> list[Query]:
        parse = self.parser.parse_as_members if as_members else self.parser.parse
        return [
            query._replace(parsed=self.parser.mark_quoted_text(parsed, query.raw_text))
            for query, parsed in zip(queries, parse([q.phrase for q in queries]), strict=True)
        ]

    def _route_classes(
        self,
        queries: list[Query],
        run: Callable[[list[Query]], Outputs],
        counts: tuple[int, ...],
        rerank: bool = True,
    ) -> Outputs:
        """A fine-tuned class goes to its own head, and the other queries to `run`."""
        if not (self.tiler and self.network.config.classes):
            return run(queries)
        classes = ClassPredictor(self.runner, self.tiler)
        outputs = [classes.predict(query, counts, rerank) for query in queries]
        others = iter(run([q for q, output in zip(queries, outputs, strict=True) if not output]))
        return [output or next(others) for output in outputs]

    def _decide(self, forward: Forward, counts: tuple[int, ...], queries: list[Query]) -> Outputs:
        queries, outputs = self.run_adaptively(forward, counts, True, queries)
        if self.crops:
            self.crops.rescore_predictions(queries, outputs)
        return outputs

    def run_adaptively(
        self, forward: Forward, counts: tuple[int, ...], ranked: bool, queries: list[Query]
    ) -> tuple[list[Query], Outputs]:
        """A query whose subject seems small runs again with more views. Returns those too."""
        queries = self.views.select_first_views(queries)
        outputs = self.runner.run(forward, queries, *counts, ranked=ranked)
        select = self.views.select_subject_windows
        indices: Iterable[int] = range(len(queries))
        while added := {i: windows for i in indices if (windows := select(queries[i], outputs[i]))}:
            tiled = self.views.add_tiles([queries[i] for i in added], [*added.values()])
            retried = self.runner.run(forward, tiled, *counts, ranked=ranked)
            for index, query, output in zip(added, tiled, retried, strict=True):
                queries[index], outputs[index] = query, output
            indices = added
        return queries, outputs

    def _detect(self, k: int, is_exhaustive: bool, queries: list[Query]) -> Outputs:
        has_decision_stage = isinstance(self.network.heads, ReasoningHeads)
        counts = Counter(query.scene for query in queries if has_decision_stage)
        ratios = [get_prior_ratio(counts[query.scene]) for query in queries]
        queries = [  # in a long list of classes, the ranker is not worth its time
            query._replace(parsed=query.parsed.as_name())
            if ratio > 1 and not query.parsed.is_name and query.parsed.parts.is_bare
            else query
            for query, ratio in zip(queries, ratios, strict=True)
        ]
        first = self.views.select_first_views(queries, lists_matches=True)
        outputs = MatchFinder(self.runner, self.views, k, is_exhaustive).find(first, ratios)
        for output, ratio in zip(outputs, ratios, strict=True):
            divide_odds(output, ratio)
        if self.crops:
            self.crops.rescore_matches(first, outputs)
        if has_decision_stage:
            described = [
                i for i, q in enumerate(queries) if ratios[i] == 1 and not q.parsed.is_name
            ]
            self._insert_predictions(queries, outputs, described)
        by_scene: dict[Scene, Outputs] = {}
        for query, output in zip(queries, outputs, strict=True):
            by_scene.setdefault(query.scene, []).append(output)
        for group in by_scene.values():
            suppress_across_classes(group)
        return outputs

    def _insert_predictions(
        self, queries: list[Query], outputs: Outputs, indices: list[int]
    ) -> None:
        """A description's best match is the box and score of `predict`, as a name's already is."""
        forward, counts = self.network.heads.predict, (self.network.config.k,)
        predicted = self._decide(forward, counts, [queries[index] for index in indices])
        for index, output in zip(indices, predicted, strict=True):
            assert output.output.prediction is not None
            row = slice(output.index, output.index + 1)
            box, score = (np.asarray(part[row]) for part in output.output.prediction[1:3])
            outputs[index] = merge_matches((box, score), outputs[index], float(score[0]))
