"""The Python interface."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from ppgn import models
from ppgn.config import ModelConfig
from ppgn.image_result import ImageResult
from ppgn.inference import sharding
from ppgn.inference.acceleration import accelerate_predictor
from ppgn.inference.frame_stream import FrameStream
from ppgn.inference.jobs import Job, Task
from ppgn.inference.masks import Segmenter
from ppgn.inference.match_lists import list_matches
from ppgn.inference.predictor import Predictor
from ppgn.inference.prompts import (
    NamedPrompt,
    Phrases,
    list_phrases,
    make_prompts,
    prefer_class_names,
)
from ppgn.inference.query import Query, make_rank_query
from ppgn.inference.serialization import make_result_row
from ppgn.inference.sharding import ALL_ROWS, Shard
from ppgn.inference.sources import Source, Sources
from ppgn.inference.streaming import Postprocess, stream_rows
from ppgn.matches import Matches
from ppgn.modeling.network import Network
from ppgn.preview import Preview
from ppgn.results import Match, Proposal, QueryOutput
from refcore import limits, model_directory
from refcore.backbones.base import WeightsSource
from refcore.data.readers.data import Data
from refcore.data.rows import Row, make_row, parse_box, parse_list
from refcore.errors import InputError
from refcore.images.decoding import ImageInput, is_image_file
from refcore.images.video import has_video_suffix
from refcore.masks import Rle
from refcore.pipeline.scene import Scene
from refcore.runtime.devices import choose_device, choose_precision, device_context
from refcore.runtime.launch import SINGLE_PROCESS, Launch

Rows = str | os.PathLike[str] | Data | Iterable[Mapping[str, Any] | Row]


def load(
    model: str | os.PathLike[str] = "default",
    device: str | torch.device | None = None,
    precision: str | None = None,
    settings: Mapping[str, Any] | None = None,
    random_weights: bool = False,
    compile: bool = False,
) -> "Grounder":
    """Load a shipped model by name, a model directory, or a hub id.

    `device` defaults to the GPU where there is one, and `precision` (float32, bfloat16 or int8)
    to the fastest that it has. `settings` change the config, as in `{"k": 7}`. With
    `random_weights`, `model` names a preset and nothing is downloaded; that is for timing.
    `compile` runs the networks through `torch.compile`, which pays off in long runs on a GPU.
    """
    torch_device = choose_device(device)
    is_int8 = choose_precision(precision, torch_device) == "int8"  # this fails before any download
    with model_directory.preserve_rng():
        network = (
            models.create_random_network(str(model), settings)
            if random_weights
            else models.read_model(model, settings, is_int8)
        )
    return Grounder(network, torch_device, precision, compile)


def _unpickle_grounder(
    config: ModelConfig,
    weights_source: WeightsSource,
    weights: dict[str, Any],
    device: str,
    precision: str,
) -> "Grounder":
    with model_directory.preserve_rng():
        network = Network(config, weights_source)
    network.load_state_dict(weights, strict=False)
    return Grounder(network, choose_device(device), precision)


class Grounder:
    """Finds what a phrase names. It keeps no state about images, and threads may share it."""

    def __init__(
        self,
        network: Network,
        device: torch.device,
        precision: str | None = None,
        compile: bool = False,
    ) -> None:
        self.device = device
        self.precision = choose_precision(precision, device, network.config.image.supports_int8)
        if compile and self.precision == "int8":
            raise InputError(
                "compile does not go with int8; set the precision to float32 or bfloat16"
            )
        with device_context(device):
            network.to(device).eval().requires_grad_(False)
            for encoder, _ in network.list_encoders():
                encoder.set_precision(self.precision)
        self.predictor = Predictor(network, device)
        accelerate_predictor(self.predictor, compile)
        self.segmenter = Segmenter(network.weights_source, device, self.precision)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the trained weights. The backbone is read again where it is unpickled."""
        network = self.predictor.network
        return _unpickle_grounder, (
            self.config,
            network.weights_source,
            self._get_cpu_weights(),
            str(self.device),
            self.precision,
        )

    def _get_cpu_weights(self) -> dict[str, torch.Tensor]:
        with device_context(self.device):
            stored = models.get_stored_weights(self.predictor.network)
            return {name: tensor.cpu() for name, tensor in stored.items()}

    @property
    def config(self) -> ModelConfig:
        return self.predictor.network.config

    @property
    def classes(self) -> list[str]:
        """The classes that fine-tuning added."""
        return list(self.predictor.network.class_heads)

    def compute_fingerprint(self) -> str:
        """Differs between two models that could predict differently."""
        digest = hashlib.sha256(f"{self.config!r} {self.precision}".encode())
        for tensor in self._get_cpu_weights().values():
            digest.update(tensor.float().numpy().tobytes())
        return digest.hexdigest()

    def encode(self, image: ImageInput | Scene) -> Scene:
        """Encode a path, bytes, PIL image, array or tensor once, for any number of phrases."""
        return self.predictor.make_queries(image, [])[0]

    @overload
    def locate(self, image: ImageInput | Scene, phrase: str, masks: bool = False) -> Match: ...  # type: ignore[overload-overlap]

    @overload
    def locate(
        self, image: ImageInput | Scene, phrase: Iterable[str], masks: bool = False
    ) -> Matches: ...

    def locate(
        self, image: ImageInput | Scene, phrase: str | Iterable[str], masks: bool = False
    ) -> Match | Matches:
        """The best box for a phrase, or for each of several."""
        phrases = list_phrases(phrase)
        scene, queries = self.predictor.make_queries(image, phrases)
        outputs = self._run_queries(Job(k=self.config.k, masks=masks), queries)
        matches = _add_preview(Matches(map(QueryOutput.to_match, outputs, phrases)), scene)
        return matches[0] if isinstance(phrase, str) else matches

    def locate_all(
        self,
        image: ImageInput | Scene,
        phrase: str | Iterable[str],
        threshold: float | None = None,
        masks: bool = False,
    ) -> Matches:
        """Every box that fits the phrase or phrases, with a score of at least `threshold`.

        A plural gives its members, and "bus . car ." is two phrases. Where several class names fit
        one object, the best suppresses the others.
        """
        phrases = list_phrases(phrase, split_classes=True)
        scene, queries = self.predictor.make_queries(image, phrases, lists_matches=True)
        min_score = self._resolve_threshold(threshold, "detect")
        outputs = self._run_queries(Job("detect", threshold=min_score, masks=masks), queries)
        prompts = [NamedPrompt(text, text) for text in phrases]
        singular = self.predictor.predict_singular(queries)
        matches = list_matches(self.predictor, prompts, outputs, min_score, singular)
        return _add_preview(matches, scene)

    def generate(
        self, image: ImageInput | Scene, phrase: str, k: int | None = None
    ) -> list[Proposal]:
        """Stage 1 alone: up to K proposals, best first."""
        job = Job("generate", self._resolve_k(k))
        (output,) = self._run_queries(job, self.predictor.make_queries(image, [phrase])[1])
        return output.to_proposals()

    def rank(
        self,
        image: ImageInput | Scene,
        phrase: str,
        boxes: Sequence[Any] | Any,
        masks: bool = False,
    ) -> Match:
        """Stage 2 alone: the best of any [x1, y1, x2, y2] boxes, or of `generate`'s proposals."""
        self._validate_task("rank")
        items = parse_list(boxes, "boxes")
        scores = [
            getattr(item, "score", None) if isinstance(item, Proposal) else None for item in items
        ]
        scene, (query,) = self.predictor.make_queries(image, [phrase])
        query = make_rank_query(query, [getattr(item, "box", item) for item in items], scores)
        (output,) = self._run_queries(Job("rank", self.config.k, masks=masks), [query])
        return replace(output.to_match(phrase), preview=Preview.from_scene(scene))

    def segment(self, image: ImageInput | Scene, boxes: Sequence[Any] | Any) -> list[Rle]:
        """The mask of the object in each [x1, y1, x2, y2] box, as COCO's RLE."""
        parsed = [parse_box(box) for box in parse_list(boxes, "boxes")]
        return list(map(self.segmenter(self.encode(image), parsed).__getitem__, parsed))

    def predict(self, rows: Rows, masks: bool = False) -> Iterator[dict[str, Any]]:
        """One result row for each row of a data file or an iterable, in order, as they are ready.

        A bad row gets `error` in place of `prediction`; it raises nothing.
        """
        is_image = isinstance(rows, bytes | Image.Image | np.ndarray | torch.Tensor | Scene)
        if isinstance(rows, str | os.PathLike):
            is_image = is_image_file(Path(rows)) or has_video_suffix(Path(rows))
        if is_image:
            raise InputError(
                "`predict` takes rows with an image and a phrase; for one image, use `locate(image, phrase)`, and for several or a video, `stream(source, phrases)`"
            )
        return (result for _, result in self.run(rows, Job(masks=masks)))

    def stream(
        self,
        source: Source,
        phrases: Phrases,
        all: bool = False,
        masks: bool = False,
        track: bool = False,
        *,
        threshold: float | None = None,
        every: int = 1,
    ) -> Iterator[ImageResult]:
        """One result for each image or frame, in order. The options are those of `ppgn locate`.

        `source` is an image, a list or iterator of images, a directory, a glob or a video. An
        unreadable image or frame gets `error` in its result; it raises nothing.
        """
        if threshold is not None and not (all and 0 <= threshold <= 1):
            raise InputError(f"threshold={threshold} must be from 0 to 1, and requires all=True")
        sources = Sources(source, every, track=track, lazy=True)
        job = Job("detect" if all else "predict", threshold=threshold, masks=masks, track=track)
        return self.stream_sources(sources, make_prompts(phrases, split_classes=all), job)

    def stream_sources(
        self, sources: Sources, prompts: Iterable[NamedPrompt], job: Job
    ) -> Iterator[ImageResult]:
        """`stream`, for callers that validate their inputs before they load a model."""
        job, prompts = self._resolve_job(job), prefer_class_names(prompts, self.classes)
        return FrameStream(
            self.predictor, self.segmenter, sources, prompts, job, self._get_postprocess(job)
        ).iterate_results()

    def run(
        self,
        rows: Rows,
        job: Job,
        shard: Shard = ALL_ROWS,
        done: int = 0,
        read_ahead: bool = False,
        launch: Launch = SINGLE_PROCESS,
    ) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Each row of `shard` with its result, after the first `done` of them.

        `read_ahead` says that an iterator's rows are available without delay, like a file's.
        The processes of a `launch` divide the rows, and each gets all the results.
        """
        job = self._resolve_job(job)
        own_shard = shard.subdivide(Shard(launch.rank, launch.count))
        indices = itertools.count()

        def is_selected(row: Row) -> bool:
            return shard.contains(row) and next(indices) >= done and own_shard.contains(row)

        if isinstance(rows, str | os.PathLike):
            rows = Data(os.fspath(rows))
        is_available = (
            rows.name != "-" if isinstance(rows, Data) else read_ahead or isinstance(rows, Sized)
        )
        directory, snapshot = Path.cwd(), self.predictor.pipeline.create_snapshot_cache()

        def parse_row(fields: Mapping[str, Any], number: int) -> Row:
            row = make_row(fields, f"row {number}", directory)
            row.image = snapshot(row.image)
            return row

        parsed_rows = (
            row if isinstance(row, Row) else parse_row(row, number)
            for number, row in enumerate(rows, 1)
        )
        postprocess = self._get_postprocess(job)
        row_results = stream_rows(
            self.predictor, parsed_rows, job, is_selected, is_available, postprocess
        )
        results = (
            (result.row, make_result_row(result, job))
            if result.query_output or result.error
            else None
            for result in row_results
        )
        return filter(
            None, sharding.gather_results(results, launch) if launch.count > 1 else results
        )

    def _resolve_job(self, job: Job) -> Job:
        """Validate `job`, and set its default threshold."""
        self._validate_task(job.task)
        if job.lists_matches and job.k:
            raise InputError(
                "K is the number of proposals for one best box; it does not go with --all"
            )
        self._resolve_k(job.k)
        return replace(job, threshold=self._resolve_threshold(job.threshold, job.task))

    def _get_postprocess(self, job: Job) -> Postprocess | None:
        return functools.partial(self._add_masks, job) if job.masks else None

    def _run_queries(self, job: Job, queries: list[Query]) -> list[QueryOutput]:
        """The queries are about one scene."""
        outputs = job.run(self.predictor, queries)
        if job.masks and queries:
            self._add_masks(job, queries[0].scene, outputs)
        return outputs

    def _add_masks(self, job: Job, scene: Scene, outputs: list[QueryOutput]) -> None:
        rles = self.segmenter(
            scene, [box for output in outputs for box in job.select_mask_boxes(output)]
        )
        for output in outputs:
            output.masks.update({box: rles[box] for box in job.select_mask_boxes(output)})

    def _resolve_threshold(self, threshold: float | None, task: Task) -> float:
        calibration = self.config.calibration
        default = (
            calibration.redaction_threshold if task == "redact" else calibration.match_threshold
        )
        return default if threshold is None else threshold

    def _resolve_k(self, k: int | None) -> int:
        if k is not None and not 1 <= k <= limits.BOXES_PER_ROW:
            raise InputError(f"K must be from 1 to {limits.BOXES_PER_ROW:,}, not {k}")
        return k or self.config.k

    def _validate_task(self, task: Task) -> None:
        heads = self.predictor.network.heads
        if task != "rank":
            heads.get_first_stage()
        elif heads.ranker is None:
            raise InputError(
                f"this {self.config.preset} model has no ranker; use `predict`, or a two-stage model"
            )


def _add_preview(matches: Matches, scene: Scene) -> Matches:
    matches.preview = Preview.from_scene(scene)
    matches[:] = [replace(match, preview=matches.preview) for match in matches]
    return matches
