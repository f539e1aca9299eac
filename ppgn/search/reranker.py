"""Stage 2 of search: verifies the candidates on their images, and yields hits in rank order."""

import contextlib
import heapq
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ppgn.grounder import Grounder
from ppgn.search.query import Candidate, SearchQuery
from ppgn.search.store import FileStat
from ppgn.search.verifier import CropVerifier
from refcore.errors import InputError
from refcore.pixel_box import Box
from refcore.progress import logger
from refcore.runtime.workers import WorkerPool

_CERTAIN_SCORE = 0.9  # from which a subject in the vocabulary needs no verification
_SAME_BOX_IOU = 0.5
_FULL_PRESENCE = 0.7  # the presence probability from which a description keeps its score


class Hit(NamedTuple):
    image: Path
    box: Box
    score: float


@dataclass(frozen=True)
class Reranker:
    grounder: Grounder
    verifier: CropVerifier
    query: SearchQuery
    threshold: float
    stale_paths: list[Path] = field(default_factory=list)

    def can_skip_image(self, candidate: Candidate) -> bool:
        return self.query.parts.is_bare and self._is_certain(candidate.score)

    def _is_certain(self, score: float) -> bool:
        return self.query.is_in_vocabulary and score >= _CERTAIN_SCORE

    def get_miss_limit(self, hit_count: int) -> int:
        """The consecutive misses that end a search. Stage 1 ranks names better than descriptions."""
        return 4 + hit_count // 4 if self.query.parts.is_bare else 6 + hit_count

    def __call__(self, candidate: Candidate) -> Hit | None:
        """None if the image was moved, deleted or modified after indexing.

        If only its mtime differs, it may be a copy, so its content is checked.
        """
        (image, box, score), name = candidate, self.query.parts.subject or self.query.phrase
        if not (stat := FileStat.from_path(image.path)) or stat.bytes != image.stat.bytes:
            self.stale_paths.append(image.path)
            return None
        if stat == image.stat and self.can_skip_image(candidate):
            return Hit(image.path, box, score)

        try:
            if stat != image.stat and not self._has_indexed_match(candidate, name):
                self.stale_paths.append(image.path)
                return None
            if not self.query.parts.is_bare:
                match = self.grounder.locate(image.path, self.query.phrase)
                box, score = match.box, score * min(1, match.presence / _FULL_PRESENCE) ** 2
            if self.query.is_verifiable and score >= self.threshold and not self._is_certain(score):
                score *= self.verifier(image.path, image.size, box, name)
            return Hit(image.path, box, score)
        except InputError:
            if FileStat.from_path(image.path) == image.stat and os.access(image.path, os.R_OK):
                raise
            return None

    def _has_indexed_match(self, candidate: Candidate, name: str) -> bool:
        """Whether the file's current content has a match at the indexed box."""
        matches = self.grounder.locate_all(candidate.image.path, name)
        return any(match.box.iou(candidate.box) > _SAME_BOX_IOU for match in matches)


def iterate_hits(reranker: Reranker, candidates: Sequence[Candidate]) -> Iterator[Hit]:
    """Reranking only lowers a score, so a hit is final once no remaining candidate exceeds it."""
    threshold = reranker.threshold
    candidates = [candidate for candidate in candidates if candidate.score >= threshold]
    bounds = [candidate.score for candidate in candidates]
    heap: list[tuple[float, Hit]] = []
    hit_count, miss_count, has_warned = 0, 0, False
    with contextlib.closing(WorkerPool(reranker.grounder.device)) as workers:
        # The first verification encodes the text too, so it gets every core.
        split = sum(map(reranker.can_skip_image, candidates)) + 1
        results = itertools.chain(
            map(reranker, candidates[:split]), workers.map(reranker, candidates[split:])
        )
        for hit, bound in zip(results, [*bounds[1:], 0], strict=False):
            if reranker.stale_paths and not has_warned:
                path, has_warned = str(reranker.stale_paths[0]), True
                logger.warning(f"{path!r} was moved, deleted or modified; index the images again")
            miss_count += hit is not None
            if hit and hit.score >= threshold:
                heapq.heappush(heap, (-hit.score, hit))
                hit_count, miss_count = hit_count + 1, 0
            is_exhausted = miss_count >= reranker.get_miss_limit(hit_count)
            while heap and (-heap[0][0] >= bound or is_exhausted):
                yield heapq.heappop(heap)[1]
            if is_exhausted:
                return
