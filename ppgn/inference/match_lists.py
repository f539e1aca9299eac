"""From one image's detections to `Matches`, whose `blur` redacts the same regions as `--blur`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ppgn
from ppgn.inference.jobs import Job
from ppgn.inference.predictor import Predictor
from ppgn.inference.prompts import NamedPrompt
from ppgn.matches import Matches
from ppgn.results import Match, QueryOutput
from refcore.boxes import IOU_THRESHOLD
from refcore.images.decoding import ImageInput
from refcore.images.tiles import get_grid_size
from refcore.pixel_box import Box


def list_matches(
    predictor: Predictor,
    prompts: Sequence[NamedPrompt],
    outputs: Sequence[QueryOutput | None],
    min_score: float,
    singular: Mapping[int, QueryOutput],
) -> Matches:
    """`outputs` has one for each prompt. `singular` is from `Predictor.predict_singular`."""
    matches = Matches(phrases=[entry.name for entry in prompts])
    min_redaction_score = predictor.network.config.calibration.redaction_threshold
    for index, ((name, _), output) in enumerate(zip(prompts, outputs, strict=True)):
        if output is None:
            continue
        candidates = output.to_matches(name, min(min_score, min_redaction_score))  # best first
        listed_count = len(output.select_matches(min_score)) if candidates else 0
        matches += candidates[:listed_count]
        if index in singular:
            matches.singular_phrases.add(name)
            matches.redaction_matches += singular[index].to_matches(name, min_redaction_score)
        else:
            matches.redaction_matches += candidates[listed_count:]
    first = next(filter(None, outputs), None)
    if first and get_grid_size(*first.transform.padded_size) != (1, 1):
        phrases = [entry.prompt for entry in prompts]
        matches.search_tiles = TileSearch(predictor, phrases, [match.box for match in matches])
    return matches


@dataclass(frozen=True)
class TileSearch:
    """Finds the matches in the tiles that `locate_all` skipped. It runs only if it is called."""

    model: Predictor | Path  # a pickle holds only the model's directory
    phrases: Sequence[str]
    listed_boxes: Sequence[Box]

    def __call__(self, image: ImageInput) -> list[Match]:
        """What `--blur` redacts, without the listed matches, which the caller may have removed."""
        predictor = self.model if isinstance(self.model, Predictor) else _load_predictor(self.model)
        min_score = predictor.network.config.calibration.redaction_threshold
        _, queries = predictor.make_queries(image, self.phrases, lists_matches=True)
        return [
            match
            for output in Job("redact").run(predictor, queries)
            for match in output.to_matches("", min_score)
            if all(match.box.iou(box) < IOU_THRESHOLD for box in self.listed_boxes)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        model = self.model
        directory = model.network.weights_source.model if isinstance(model, Predictor) else model
        return TileSearch, (directory, self.phrases, self.listed_boxes)


@functools.lru_cache(1)
def _load_predictor(directory: Path) -> Predictor:
    return ppgn.load(directory).predictor
