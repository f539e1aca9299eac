"""What a grounder returns."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

import ppgn
from ppgn.modeling.outputs import ModelOutput
from ppgn.modeling.parts import Parts
from ppgn.preview import Preview
from refcore import masks
from refcore.errors import InputError
from refcore.heads.proposals import Proposals
from refcore.images.decoding import ImageInput
from refcore.images.transform import ImageTransform
from refcore.masks import Rle
from refcore.pixel_box import Box

if TYPE_CHECKING:
    import supervision


class Modules(NamedTuple):
    subject: float
    location: float
    relationship: float


class WordAttention(NamedTuple):
    word: str
    subject: float
    location: float
    relationship: float


@dataclass(frozen=True)
class Proposal:
    box: Box
    score: float | None  # stage 1's probability; None for a box that came without one
    rank_score: float | None = None  # the ranker's probability among these proposals
    modules: Modules | None = None  # the ranker's three scores

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"box": list(self.box), "score": self.score}
        if self.modules:
            fields |= {"rank_score": self.rank_score, "modules": self.modules._asdict()}
        return fields


@dataclass(frozen=True)
class QueryOutput:
    """One phrase's row in a batch of model outputs (as arrays), converted on demand."""

    output: ModelOutput
    index: int
    transform: ImageTransform
    tokens: list[str]
    given_boxes: list[Box] | None  # boxes that the caller supplied come back exactly as they were
    parts: Parts = Parts()
    masks: dict[Box, Rle] = field(default_factory=dict)  # filled in if masks were requested

    def to_pixels(self, boxes: Any) -> list[Box]:
        return [Box(*box) for box in self.transform.to_pixels(boxes).round(2).tolist()]

    def to_proposals(self) -> list[Proposal]:
        """In the order in which they were proposed or given."""
        proposals, ranking = self.output.proposals, self.output.ranking
        count = int(proposals.valid[self.index].sum())
        boxes = self.given_boxes or self.to_pixels(proposals.boxes[self.index, :count])
        scores = [
            None if score < 0 else float(f"{score:.5g}")
            for score in proposals.scores[self.index, :count].tolist()
        ]
        if ranking is None or not count:
            return list(map(Proposal, boxes, scores))
        logits = np.asarray(ranking.logits[self.index, :count], dtype=np.float64)
        probabilities = np.exp(logits - np.logaddexp.reduce(logits)).tolist()
        modules = [
            Modules(*row) for row in _round_values(ranking.module_scores[self.index, :count])
        ]
        return list(
            map(
                Proposal, boxes, scores, (float(f"{value:.4g}") for value in probabilities), modules
            )
        )

    def to_match(self, phrase: str) -> "Match":
        prediction, index = self.output.prediction, self.index
        assert prediction is not None
        box = (
            self.given_boxes[prediction.best[index]]
            if self.given_boxes
            else self.to_pixels(prediction.box[index : index + 1])[0]
        )
        score, found = round(float(prediction.score[index]), 4), bool(prediction.found[index])
        return Match(phrase, box, score, found, self, self.masks.get(box))

    def select_matches(self, threshold: float) -> Any:
        """The indices of the boxes with a score of at least `threshold`."""
        _, scores, valid = self.output.proposals
        return (valid[self.index] & (scores[self.index] >= threshold)).nonzero()[0]

    def to_matches(self, phrase: str, threshold: float) -> "list[Match]":
        if not len(kept := self.select_matches(threshold)):
            return []
        boxes, scores = (np.asarray(part[self.index]) for part in self.output.proposals[:2])
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        return [
            Match(phrase, box, float(f"{score:.5g}"), True, rle=self.masks.get(box))
            for box, score in zip(self.to_pixels(boxes[kept]), scores[kept].tolist(), strict=True)
        ]

    def as_matches(self) -> "QueryOutput":
        """The best box as the only match. Its score is the probability that the object exists."""
        prediction, row = self.output.prediction, slice(self.index, self.index + 1)
        assert prediction is not None
        scores: Any = np.array([[self.to_match("").presence]])
        proposals = Proposals(prediction.box[row, None], scores, scores >= 0)
        return replace(self, output=ModelOutput(proposals), index=0)

    def to_suspects(self) -> list[Proposal]:
        """The patches that a one-stage model attended to, each scored by its activation."""
        suspects = self.output.suspects
        if suspects is None:
            return []
        return list(
            map(
                Proposal,
                self.to_pixels(suspects.cells[self.index]),
                _round_values(suspects.activation[self.index]),
            )
        )


@dataclass(frozen=True)
class Match:
    phrase: str
    box: Box  # the best guess, even where `found` is false
    score: float  # the probability that the object is present and this is its box
    found: bool  # false if the object seems to be absent
    query_output: QueryOutput | None = field(default=None, repr=False, compare=False)
    rle: Rle | None = field(default=None, repr=False, compare=False)  # the mask, as COCO has it
    track_id: int | None = None  # with `track`: the same for one object in every frame
    preview: Preview | None = field(default=None, repr=False, compare=False)

    @property
    def mask(self) -> masks.Bitmap | None:
        """[H,W] bool, if masks were requested and the object was found."""
        return masks.decode(self.rle) if self.rle else None

    @cached_property
    def proposals(self) -> list[Proposal]:
        """The boxes that were considered, best first."""
        proposals = self.query_output.to_proposals() if self.query_output else []
        return sorted(
            proposals, key=lambda proposal: (proposal.box != self.box, -(proposal.rank_score or 0))
        )

    @property
    def presence(self) -> float:
        """The probability that the object is present, regardless of its box."""
        prediction = self.query_output and self.query_output.output.prediction
        if not (self.query_output and prediction):
            return self.score
        return float(np.exp(-np.logaddexp(0, -float(prediction.presence[self.query_output.index]))))

    @property
    def parts(self) -> Parts:
        """How the phrase was parsed. All empty for a model without a reasoner."""
        return self.query_output.parts if self.query_output else Parts()

    @property
    def module_weights(self) -> Modules | None:
        """The weight of each of the ranker's modules. None without a ranker."""
        if not (self.query_output and self.query_output.output.ranking):
            return None
        return Modules(
            *_round_values(self.query_output.output.ranking.module_weights[self.query_output.index])
        )

    @property
    def detector_weight(self) -> float | None:
        """The weight of the detector in place of the modules. None without a ranker."""
        if not (self.query_output and self.query_output.output.ranking):
            return None
        prediction = self.query_output.output.prediction
        if prediction is None or prediction.detector_weight is None:
            return 0.0
        return round(float(prediction.detector_weight[self.query_output.index]), 4)

    @property
    def word_attention(self) -> list[WordAttention]:
        """Each module's attention to each word. Empty without a ranker."""
        if not (self.query_output and self.query_output.output.ranking):
            return []
        by_word = _round_values(
            self.query_output.output.ranking.word_attention[self.query_output.index].T
        )
        return [
            WordAttention(word, *weights)
            for word, weights in zip(self.query_output.tokens, by_word, strict=False)
        ]

    def to_dict(self) -> dict[str, Any]:
        fields = {"box": list(self.box), "score": self.score, "found": self.found}
        optional = {"mask": self.rle, "track_id": self.track_id}
        return fields | {key: value for key, value in optional.items() if value}

    def to_supervision(self) -> "supervision.Detections":
        return ppgn.Matches([self]).to_supervision()

    def draw(self, image: ImageInput) -> Image.Image:
        return ppgn.Matches([self]).draw(image)

    def crop(self, image: ImageInput) -> Image.Image:
        if not self.found:
            raise InputError(f"{self.phrase!r} was not found; check `found` before `crop`")
        return ppgn.Matches([self]).crops(image)[0]

    def _repr_png_(self) -> bytes | None:
        return self.preview.render(ppgn.Matches([self]).to_overlays()) if self.preview else None


def _round_values(values: Any) -> list[Any]:
    return np.asarray(values, dtype=np.float64).round(4).tolist()
