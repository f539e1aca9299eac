"""From the frames of `Sources` to one `ImageResult` for each."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ppgn.image_result import ImageResult
from ppgn.inference.jobs import Job
from ppgn.inference.masks import Segmenter
from ppgn.inference.match_lists import list_matches
from ppgn.inference.predictor import Predictor
from ppgn.inference.prompts import NamedPrompt
from ppgn.inference.serialization import make_result_row, make_tracked_row
from ppgn.inference.sources import Frame, Sources
from ppgn.inference.streaming import Postprocess, RowResult, stream_rows
from ppgn.inference.timeline import DescriptionTimeline, RedactionTimeline, Timeline
from ppgn.inference.tracker import Tracker
from ppgn.matches import Matches
from ppgn.result_rows import Result
from ppgn.results import Match
from refcore.backbones.features import ImageFeatures
from refcore.data.rows import Row
from refcore.data.text import normalize_phrase
from refcore.errors import InputError
from refcore.images.decoding import ImageSource
from refcore.images.transform import ImageTransform
from refcore.pipeline.scene import Scene

FrameOutputs = tuple[Frame, Sequence[RowResult]]  # one for each prompt

_NOMINAL_FRAME_RATE = 10  # per second, of frames without timestamps
_MIN_FRAME_INTERVAL = 1e-3  # seconds
_MAX_BATCH_WAIT = 0.05  # seconds for which a live source is read before its frames are processed


@dataclass(frozen=True)
class FrameStream:
    predictor: Predictor
    segmenter: Segmenter
    sources: Sources
    prompts: Sequence[NamedPrompt]
    job: Job  # with its threshold set
    postprocess: Postprocess | None

    def iterate_results(self) -> Iterator[ImageResult]:
        frames = self.sources.iterate_frames(self.predictor.network.config.image)
        batches = [frames] if self.sources.live is None else self._batch_live_frames(frames)
        outputs = itertools.chain.from_iterable(map(self._predict, batches))
        if not self.job.links_frames:
            yield from itertools.starmap(self._make_result, outputs)
            return
        # Redaction tracks each source separately.
        clips = itertools.groupby(outputs, lambda pair: self.job.track or pair[0].source_index)
        for _, clip in clips:
            yield from self._track_clip(clip)

    def _batch_live_frames(self, frames: Iterator[Frame]) -> Iterator[Iterable[Frame]]:
        """Batches grow to what the device processes at once, while frames arrive without delay."""
        capacity = max(self.predictor.pipeline.limits.image_count, torch.get_num_threads())
        size = 1
        while True:
            batch, deadline = [], time.monotonic() + _MAX_BATCH_WAIT
            for frame in frames:
                batch.append(frame)
                if len(batch) == size or time.monotonic() > deadline:
                    break
            if not batch:
                return
            yield batch
            size = min(2 * size, capacity)

    def _predict(self, frames: Iterable[Frame]) -> Iterator[FrameOutputs]:
        """The yielded frames have no `input`, so that they can be buffered."""
        pending: deque[Frame] = deque()
        phrases = [normalize_phrase(entry.prompt) for entry in self.prompts]

        def iterate_rows() -> Iterator[Row]:
            for frame in frames:
                pending.append(frame._replace(input=None))
                for fields, phrase in zip(self._make_fields(frame), phrases, strict=True):
                    yield Row(fields, "", frame.input, phrase, error=frame.error)

        results = stream_rows(
            self.predictor,
            iterate_rows(),
            self.job,
            lambda row: row.image is not None or bool(row.error),
            read_ahead=True,
            postprocess=None if self.job.links_frames else self.postprocess,
        )
        for group in itertools.batched(results, len(phrases)):
            frame = pending.popleft()
            errors = filter(None, (frame.error, *(result.error for result in group)))
            yield frame._replace(error=next(errors, None)), group

    def _make_fields(self, frame: Frame) -> list[Result]:
        position = {"frame": frame.number, "time": frame.time}
        return [
            {"image": str(frame.path or "-"), "phrase": name}
            | {key: value for key, value in position.items() if value is not None}
            | ({"prompt": prompt} if prompt != name else {})
            for name, prompt in self.prompts
        ]

    def _make_result(self, frame: Frame, results: Sequence[RowResult]) -> ImageResult:
        outputs = [result.query_output for result in results]
        if self.job.lists_matches:
            matches = list_matches(
                self.predictor, self.prompts, outputs, self.job.threshold or 0, {}
            )
        else:
            names = [entry.name for entry in self.prompts]
            pairs = zip(outputs, names, strict=True)
            matches = Matches((output.to_match(name) for output, name in pairs if output), names)
        rows = [make_result_row(result, self.job) for result in results]
        return _to_image_result(frame, matches, rows)

    def _track_clip(self, clip: Iterator[FrameOutputs]) -> Iterator[ImageResult]:
        """A result is yielded when no later frame can change it or, if live, without delay."""
        timelines = self._create_timelines()
        delay = max(timeline.delay for timeline in timelines) if self.sources.live is None else 0
        pending: deque[tuple[float, Frame]] = deque()
        now = -1.0
        for frame, results in clip:
            nominal_time = (frame.number or 0) / _NOMINAL_FRAME_RATE
            now = max(nominal_time if frame.time is None else frame.time, now + _MIN_FRAME_INTERVAL)
            for timeline, result in zip(timelines, results, strict=True):
                timeline.add_frame(now, result.detections)
            pending.append((now, frame))
            is_skipped = not (results[0].detections or frame.error)
            while pending and not is_skipped and pending[0][0] <= now - delay:
                yield self._make_tracked_result(pending.popleft()[1], timelines)
        for _, frame in pending:
            yield self._make_tracked_result(frame, timelines)

    def _create_timelines(self) -> list[Timeline]:
        threshold, track_ids = self.job.threshold or 0, itertools.count(1)

        def create_timeline(name: str, prompt: str) -> Timeline:
            (parsed,) = self.predictor.parser.parse([normalize_phrase(prompt)])
            if self.job.selects_track(prompt, parsed.parts):
                return DescriptionTimeline(name, parsed.parts, threshold, track_ids)
            if self.job.task == "redact":
                return RedactionTimeline(name, track_ids)
            return Timeline(name, Tracker(threshold), track_ids)

        return list(itertools.starmap(create_timeline, self.prompts))

    def _make_tracked_result(self, frame: Frame, timelines: Sequence[Timeline]) -> ImageResult:
        groups = [timeline.pop_frame() for timeline in timelines]
        if frame.number is None:  # a still image, in a redaction
            groups = [[replace(match, track_id=None) for match in group] for group in groups]
        if self.job.masks and not frame.error:
            try:
                groups = self._add_masks(frame, groups)
            except InputError as error:
                frame = frame._replace(error=str(error))
        rows = [
            make_tracked_row(fields, group, frame.error, self.job)
            for fields, group in zip(self._make_fields(frame), groups, strict=True)
        ]
        matches = () if frame.error else itertools.chain.from_iterable(groups)
        return _to_image_result(frame, Matches(matches, [e.name for e in self.prompts]), rows)

    def _add_masks(self, frame: Frame, groups: list[list[Match]]) -> list[list[Match]]:
        """Only reported boxes are segmented, interpolated ones included."""
        boxes = [match.box for group in groups for match in group if match.found]
        if not (boxes and frame.load_image):
            return groups
        image = frame.load_image()
        scene = Scene(ImageFeatures([]), ImageTransform(*image.size), "", source=ImageSource(image))
        rles = self.segmenter(scene, boxes)
        return [[replace(m, rle=rles[m.box]) if m.found else m for m in group] for group in groups]


def _to_image_result(frame: Frame, matches: Matches, rows: list[Result]) -> ImageResult:
    position = frame.path, frame.number, frame.time
    load_image = None if frame.error else frame.load_image
    return ImageResult(*position, matches, frame.error, rows, frame.source_index, load_image)
