"""Chooses and encodes the views of an image: its input size, and tiles where objects are small."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ppgn.inference.query import Query
from ppgn.inference.suppression import get_matches
from ppgn.inference.tiling import Tiler
from ppgn.modeling.network import Network
from ppgn.modeling.outputs import SMALL_AREA, SubjectStats
from ppgn.modeling.parts import ParsedPhrase
from ppgn.results import QueryOutput
from refcore.boxes import get_area
from refcore.images import tiles
from refcore.images.tiles import WHOLE_IMAGE, Windows
from refcore.pipeline.image_pipeline import ImagePipeline

_DENSE_MIN_CANDIDATES = 20
_MIN_SCORE, _PLAUSIBLE_SCORE = 0.01, 0.25  # of a candidate, and of a match
_DENSE_SCORE_RATIO = 0.1  # of a candidate's score to the best
_TILE_SCORE_RATIO = 0.05  # the same, to that of the best large match


@dataclass(frozen=True)
class ViewSelector:
    """A view depends only on the image and the one phrase, so no answer depends on its batch."""

    network: Network
    pipeline: ImagePipeline
    tiler: Tiler | None

    @cached_property
    def has_high_resolution(self) -> bool:
        config = self.network.config
        return bool(config.reasoner and config.reasoner.closer_look and not config.image.letterbox)

    def get_input_size(self, phrase: ParsedPhrase, lists_matches: bool = False) -> int:
        """A name may be of a small object, and so may some of any phrase's matches."""
        config, detector = self.network.config, self.network.detector
        is_high = self.has_high_resolution and (phrase.is_name or lists_matches)
        return (
            detector.tile_size if detector and is_high and not config.legacy else config.image.size
        )

    def select_first_views(
        self, queries: Sequence[Query], lists_matches: bool = False
    ) -> list[Query]:
        sizes = [self.get_input_size(query.parsed, lists_matches) for query in queries]
        scenes = self.pipeline.resize_scenes([query.scene for query in queries], sizes)
        return [
            query if scene is query.scene else query._replace(scene=scene)
            for query, scene in zip(queries, scenes, strict=True)
        ]

    def add_tiles(self, queries: Sequence[Query], windows: Sequence[Windows]) -> list[Query]:
        """Each query with its `windows`, after the tiles that it has."""
        if not (self.tiler and any(windows)):
            return list(queries)
        untiled = [query.untiled_scene or query.scene for query in queries]
        combined = [query.windows + added for query, added in zip(queries, windows, strict=True)]
        scenes = self.tiler.add_tiles(untiled, combined)
        return [
            query._replace(scene=scene, windows=own, untiled_scene=base)
            for query, scene, own, base in zip(queries, scenes, combined, untiled, strict=True)
        ]

    def add_all_tiles(self, queries: Sequence[Query]) -> list[Query]:
        return self.add_tiles(queries, list(map(self.list_windows, queries)))

    def list_windows(self, query: Query, dense: bool = False) -> Windows:
        """The high-resolution views that `query` has not had."""
        if not (self.tiler and self.has_high_resolution):
            return ()
        scene = query.scene
        used = query.windows + (WHOLE_IMAGE,) * (scene.input_size == self.tiler.size)
        windows = tiles.get_windows(*scene.transform.padded_size, dense)
        return tuple([window for window in windows if window not in used])

    def select_subject_windows(self, query: Query, output: QueryOutput) -> Windows:
        """For a subject that seems small: the whole image at high resolution, and then tiles."""
        stats = output.output.subject_stats
        if not (stats and (windows := self.list_windows(query))):
            return ()
        columns, rows = tiles.get_grid_size(*output.transform.padded_size)
        if columns != rows:  # a strip, whose first view is too distorted to judge by
            return windows
        own = SubjectStats(*(part[output.index] for part in stats))
        if not self.network.heads.needs_high_resolution(own, query.parsed, rows):
            return ()
        if self.network.config.legacy:
            return windows
        if WHOLE_IMAGE in windows:
            return (WHOLE_IMAGE,)
        return _select_tiles(query, windows, own.boxes, own.probabilities)

    def select_match_windows(
        self, query: Query, output: QueryOutput, prior_ratio: float, dense: bool
    ) -> Windows:
        """The tiles that may show further matches."""
        if dense:
            return self.list_windows(query, dense) if _is_dense_group(output, prior_ratio) else ()
        if not (windows := self.list_windows(query)):
            return ()
        columns, rows = tiles.get_grid_size(*output.transform.padded_size)
        if columns != rows:
            return windows
        return _select_tiles(query, windows, *get_matches(output), prior_ratio)


def _select_tiles(
    query: Query, windows: Windows, boxes: Any, scores: Any, prior_ratio: float = 1
) -> Windows:
    """An object that a tile would find nearly always has a weak candidate in the whole image, so
    those tiles come first. The others are searched before a refusal, except in a long list."""
    is_small = _is_small(boxes)
    part_score = _TILE_SCORE_RATIO * scores[~is_small].max(initial=0)  # of a large match's parts
    is_candidate = is_small & (scores > max(_MIN_SCORE * prior_ratio, part_score))
    if {*query.windows} <= {WHOLE_IMAGE} and is_candidate.any():
        return tiles.cover_boxes(windows, boxes[is_candidate])
    return windows if prior_ratio == 1 and scores.max(initial=0) < _PLAUSIBLE_SCORE else ()


def _is_dense_group(output: QueryOutput, prior_ratio: float) -> bool:
    """In a dense group the detector's scores collapse, so even improbable boxes count."""
    boxes, scores = get_matches(output)
    # Each further name in a list is also one more chance of a false alarm, hence the square.
    indices = (scores > _MIN_SCORE * prior_ratio**2).nonzero()[0]
    if len(indices) < _DENSE_MIN_CANDIDATES:
        return False
    is_candidate = scores[indices] > _DENSE_SCORE_RATIO * scores.max()
    return bool((_is_small(boxes[indices]) & is_candidate).sum() >= _DENSE_MIN_CANDIDATES)


def _is_small(boxes: Any) -> Any:
    return get_area(boxes) < SMALL_AREA
