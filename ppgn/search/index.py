"""The Python interface of an index."""

import contextlib
import functools
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ppgn.grounder import Grounder, load
from ppgn.inference.sharding import ALL_ROWS, Shard
from ppgn.search.neighbours import NeighbourSearch
from ppgn.search.query import Candidate, SearchQuery
from ppgn.search.regions import EncodedRegions, RegionQuantizer
from ppgn.search.reranker import Reranker, iterate_hits
from ppgn.search.store import FileStat, IndexStore
from ppgn.search.verifier import CropVerifier
from refcore.data.rows import FORMAT_FIELD, RESULT_FORMAT, Row
from refcore.data.text import normalize_phrase
from refcore.errors import InputError
from refcore.images.listing import list_images
from refcore.pipeline.image_pipeline import ImagePipeline
from refcore.progress import track_progress
from refcore.runtime.devices import inference_context
from refcore.runtime.workers import WorkerPool

ImagePaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_CONFIDENT_SCORE = 0.5
MAX_HITS = 10_000
_SHORTLIST_SIZE, _SHORTLIST_PER_HIT = 300, 5  # images whose regions are read, per embedding
_SATURATION, _EXPANSION = (
    0.8,
    3,
)  # a shortlist with this fraction of confident hits grows by this factor
_COMMIT_SECONDS = 2


@dataclass
class Update:
    """The result of `Index.add`."""

    added: int = 0  # new or changed
    unchanged: int = 0
    dropped: int = 0
    errors: list[str] = field(default_factory=list)  # of the skipped images


class Index:
    """A search index of images, stored in `directory`. Threads and processes may share it.

    `model` is a grounder or its name. The default is the shipped model that built the index.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: Grounder | str | os.PathLike[str] | None = None,
    ) -> None:
        self.store = IndexStore(Path(directory))
        self.neighbours = NeighbourSearch(self.store)
        metadata = self.store.read_metadata() if self.store.exists() else {}
        model = model or metadata.get("model", "default")
        self.grounder = model if isinstance(model, Grounder) else load(model)
        predictor = self.grounder.predictor
        network = predictor.network
        if not self.grounder.config.reasoner or network.config.image.letterbox:
            raise InputError(
                "this model cannot search: it has no reasoner. Use a shipped one, or one fine-tuned from it"
            )
        encoder, config = network.config.image.get_training_encoder(network.image_encoder)
        self._pipeline = ImagePipeline(encoder, config, predictor.device)
        self._verifier = CropVerifier(predictor, self.grounder.precision)
        queries = network.heads.concept_queries
        self._vocabulary = queries.float().cpu()
        self._encoder_config = config.model_dump(include={"name", "revision", "size"})
        if metadata:
            self._quantizer = self._load_quantizer(metadata)

    def _load_quantizer(self, metadata: dict[str, Any]) -> RegionQuantizer:
        """Raises if the index was built with another encoder."""
        if (stored := json.loads(metadata["encoder"])) != self._encoder_config:
            expected, actual = map("{name} at {size} px".format_map, (stored, self._encoder_config))
            actual = "another revision of it" if actual == expected else actual
            raise InputError(
                f"{self.store.directory} was built with {expected}, as `{metadata['model']}` has, and this model has {actual}"
            )
        return RegionQuantizer.from_bytes(metadata["coder"])

    @functools.cached_property
    def _quantizer(self) -> RegionQuantizer:
        return self._load_quantizer(self.store.read_metadata())

    def __len__(self) -> int:
        return len(self.store) if self.store.exists() else 0

    def add(self, images: ImagePaths, shard: Shard = ALL_ROWS) -> Update:
        """Synchronize the index with `images`, which are files or directory trees."""
        images = [images] if isinstance(images, str | os.PathLike) else images
        inputs = [Path(os.path.abspath(path)) for path in images]
        for path in inputs:
            if not path.exists():
                raise InputError(f"{path}: No such file or directory")
        paths = dict.fromkeys(
            path for root in inputs for path in (list_images(root) if root.is_dir() else [root])
        )
        if not self.store.exists():
            encoder, model = json.dumps(self._encoder_config), self.grounder.config.preset
            quantizer = RegionQuantizer.fit(self._vocabulary).to_bytes()
            self.store.create({"encoder": encoder, "model": model, "coder": quantizer})
        indexed, roots, update = self.store.read_file_stats(), set(inputs), Update()

        def is_in_shard(path: Path) -> bool:
            return shard.contains(Row({}, "", path))

        # A missing directory may be unmounted, so its images stay unless an ancestor is in `roots`.
        deleted = [
            path
            for path in filter(is_in_shard, indexed.keys() - paths.keys())
            if not path.exists() and (path.parent.is_dir() or not roots.isdisjoint(path.parents))
        ]
        self.store.delete_images(deleted)
        shard_paths = list(filter(is_in_shard, paths))
        pending = [
            path
            for path in shard_paths
            if path not in indexed or indexed[path] != FileStat.from_path(path)
        ]
        update.dropped, update.unchanged = len(deleted), len(shard_paths) - len(pending)
        self._encode_and_insert(pending, indexed, update)
        return update

    def _encode_and_insert(
        self, paths: list[Path], indexed: dict[Path, FileStat], update: Update
    ) -> None:
        batch_size, quantize = self._pipeline.limits.image_count, self._quantizer.encode_image

        def encode_batch(batch: Sequence[Path]) -> list[Any]:
            # Before reading, so that a concurrent modification is detected later.
            stats = [FileStat.from_path(path) or FileStat(0, 0) for path in batch]
            scenes = self._pipeline.encode(batch)
            with inference_context(self._pipeline.device):
                return [
                    scene
                    if isinstance(scene, InputError)
                    else (path, stat, scene.size, quantize(scene.features, self._vocabulary))
                    for path, stat, scene in zip(batch, stats, scenes, strict=True)
                ]

        pending: list[tuple[Path, FileStat, tuple[int, int], EncodedRegions]] = []
        deadline = time.monotonic() + _COMMIT_SECONDS
        with contextlib.closing(WorkerPool(self._pipeline.device)) as workers:
            batches = workers.map(encode_batch, itertools.batched(paths, batch_size))
            results = track_progress(itertools.chain.from_iterable(batches), "indexing", len(paths))
            for result, path in zip(results, paths, strict=True):
                if isinstance(result, InputError):
                    update.errors.append(str(result))
                    self.store.delete_images([path] if path in indexed else [])
                    continue
                pending.append(result)
                update.added += 1
                if time.monotonic() > deadline:
                    self.store.insert_images(pending)
                    pending, deadline = [], time.monotonic() + _COMMIT_SECONDS
        self.store.insert_images(pending)

    def search(
        self, phrase: str, top: int = 20, threshold: float | None = None
    ) -> list[dict[str, Any]]:
        """Result rows for the `top` images that match `phrase`, best first."""
        return list(self.stream(phrase, top, threshold))

    def stream(
        self, phrase: str, top: int = 20, threshold: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """Like `search`, but yields each row as soon as its rank is final."""
        if threshold is None:
            threshold = self.grounder.config.calibration.match_threshold
        if not (1 <= top <= MAX_HITS and 0 <= threshold <= 1):
            raise InputError(f"top must be from 1 to {MAX_HITS:,}, and the threshold from 0 to 1")
        query = SearchQuery(self.grounder.predictor, normalize_phrase(phrase))
        reranker = Reranker(self.grounder, self._verifier, query, threshold)
        proposals = self.propose(query, top)
        return (
            {
                "image": str(hit.image),
                "phrase": phrase,
                "prediction": {"box": list(hit.box), "score": round(hit.score, 4), "found": True},
                FORMAT_FIELD: RESULT_FORMAT,
            }
            for hit in itertools.islice(iterate_hits(reranker, proposals), top)
        )

    def propose(self, query: SearchQuery, top: int) -> list[Candidate]:
        """Stage 1: enough candidates for `top` hits, best first."""
        count = _SHORTLIST_SIZE + _SHORTLIST_PER_HIT * top
        codes = map(self._quantizer.encode_query, query.list_embeddings())
        rankings = [self.neighbours.find_nearest(code, _EXPANSION * count) for code in codes]
        shortlist = {image_id for ids in rankings for image_id in ids[:count]}
        proposals = query.propose(self.store.read_images(sorted(shortlist)))
        if sum(item.score >= _CONFIDENT_SCORE for item in proposals) >= _SATURATION * len(
            shortlist
        ):
            remaining = set().union(*rankings) - shortlist
            proposals += query.propose(self.store.read_images(sorted(remaining)))
        return sorted(proposals, key=lambda item: -item.score)
