"""The heads of model format 2 with a reasoner."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppgn.config import ModelConfig
from ppgn.detectors.base import Detector
from ppgn.modeling import parser
from ppgn.modeling.instance_scorer import Instances
from ppgn.modeling.legacy.gated_heads import GatedHeads
from ppgn.modeling.legacy.name_gate import GatedInputs
from ppgn.modeling.legacy.parse import Parse
from ppgn.modeling.legacy.reasoner import MAX_INSTANCES, GroundedParse, Reasoner, ReasonerOutput
from ppgn.modeling.outputs import ModelOutput, SubjectStats
from ppgn.modeling.parser import ParseIndices
from ppgn.modeling.parts import ParsedPhrase
from ppgn.modeling.similarity import compute_patch_weights
from refcore import boxes
from refcore.backbones.base import ImageEncoder
from refcore.backbones.features import (
    SPANS,
    ImageFeatures,
    PhraseFeatures,
    WordTokens,
    get_all_patches,
)
from refcore.heads.proposals import Proposals, select_top_k
from refcore.heads.word_encoder import MASKED

_PATCH_COUNT = 80  # of each view: the best for the subject, among which its instances are sought
_INSTANCE_WEIGHT, _BY_NAME_WEIGHT = 0.15, 0.7  # among the proposals, and more where they decide
_JUDGED_MATCHES = 40


@dataclass
class ReasonerInputs(GatedInputs):
    phrases: PhraseFeatures
    grounded: GroundedParse
    is_finetuned: Tensor  # [N] True where the fine-tuned heads bypass the reasoner


class GatedReasoningHeads(GatedHeads):
    finetuned_ids: Tensor  # the word ids of `config.reasoner.taught`, after a placeholder

    def __init__(self, config: ModelConfig, images: ImageEncoder, word_width: int) -> None:
        super().__init__(config, images, word_width)
        assert config.reasoner and images.embedding_width
        self.reasoner = Reasoner(config.reasoner.names, images.embedding_width)
        self.register_buffer("finetuned_ids", torch.tensor([-1]), persistent=False)

    @property
    def concept_queries(self) -> Tensor:
        return self.reasoner.instance_scorer.vocabulary.queries

    def embed_vocabulary(self, detector: Detector) -> None:
        """Fill the tables that these formats do not store."""
        assert self.config.reasoner
        self.reasoner.instance_scorer.labels.embed_labels(detector)
        tokens = detector.tokenize_words(["a", *self.config.reasoner.taught])
        self.finetuned_ids = F.pad(detector.embed_words(tokens).ids[1:, 0], (1, 0), value=-1)

    def parse(self, words: WordTokens) -> ParseIndices:
        """The model's fields are `is_finetuned` and `is_name`."""
        roles, fields = self.reasoner.parser.parse(words.embeddings, words.mask)
        noun = words.ids.gather(1, parser.get_part_spans(fields)[:, :1] // SPANS)
        is_finetuned = (noun == self.finetuned_ids).any(1, keepdim=True)
        is_name = (roles.amax(1, keepdim=True) == parser.SUBJECT) * (len(self.finetuned_ids) == 1)
        return ParseIndices(roles, torch.cat([fields, is_finetuned, is_name], 1))

    def needs_high_resolution(self, stats: Any, phrase: ParsedPhrase, tile_count: int) -> bool:
        (best, *_), rank, small_area = stats.probabilities, phrase.fields[0], 0.012
        areas: Any = boxes.get_area(stats.boxes)
        plausible = areas[stats.probabilities > max(0.1, 0.3 * best)]
        is_small = areas[0] < small_area and best > 0.2
        counts = rank > 1 or (rank > 0 and plausible.min(initial=1) < small_area)
        is_uncertain = best < 0.7 and (phrase.parts.is_bare or tile_count > 1)
        return bool(phrase.parts.subject and (is_small or counts or is_uncertain))

    def prepare(self, images: ImageFeatures) -> ImageFeatures:
        odds = self.reasoner.instance_scorer.vocabulary.compute_odds(get_all_patches(images)[1])
        return images._replace(concept_scores=odds)

    def fuse(self, images: ImageFeatures, phrases: PhraseFeatures, k: int = 0) -> ReasonerInputs:
        assert phrases.fields is not None
        fused = self.fuse_words(images, phrases)
        grounded = self.reasoner.ground_parse(fused, phrases, _get_patch_count(images, k))
        is_finetuned = phrases.fields[:, -2] > 0
        return ReasonerInputs(
            **vars(fused), phrases=phrases, grounded=grounded, is_finetuned=is_finetuned
        )

    def propose(self, inputs: Any, k: int) -> ModelOutput:
        output = super().propose(inputs, max(k, self.config.k))
        own, found = output.proposals, inputs.grounded.subjects.take_first(MAX_INSTANCES)
        weight = _INSTANCE_WEIGHT + _BY_NAME_WEIGHT * (
            ~inputs.grounded.uses_heads | (inputs.grounded.parse.rank.argmax(1) > 1)
        )
        weight = (weight * ~inputs.is_finetuned)[:, None]
        probabilities = [
            (1 - weight) * own.scores * own.valid,
            weight * F.logsigmoid(found.logits).softmax(1) * (found.logits > MASKED),
        ]
        logits = torch.cat(probabilities, 1)
        logits = torch.where(logits > 0, logits.clamp(min=1e-30).log(), -1e9)
        merged = select_top_k(
            torch.cat([own.boxes, found.boxes], 1), logits, max(k, self.config.k), 0.6, 0
        )
        return output._replace(
            proposals=merged.take_first(k), subject_stats=_compute_subject_stats(inputs)
        )

    def _run_reasoner(
        self, inputs: Any, proposals: Proposals
    ) -> tuple[ModelOutput, ReasonerOutput]:
        """The output of the heads alone, and the reasoner's."""
        siglip = self.score_with_siglip(inputs, inputs.phrases, proposals)
        output = self.decide_with(inputs, proposals, siglip)
        assert output.prediction is not None
        logits = output.ranking.logits if output.ranking else (proposals.scores + 1e-6).log()
        logits = logits - self.config.calibration.siglip_weight * siglip
        logits = logits.masked_fill(~proposals.valid, MASKED).log_softmax(1)
        features = self.reasoner.extract_features(
            inputs,
            inputs.phrases,
            inputs.grounded,
            proposals,
            logits,
            siglip,
            output.prediction.presence,
        )
        return output, self.reasoner(features)

    def decide(self, inputs: Any, phrases: PhraseFeatures, proposals: Proposals) -> ModelOutput:
        (_, ranking, own, *_), output = self._run_reasoner(inputs, proposals)
        is_finetuned = inputs.is_finetuned
        assert own is not None
        best = torch.where(is_finetuned, own.best, output.logits.argmax(1))
        presence = torch.where(is_finetuned, own.presence, output.presence)
        score = torch.where(
            is_finetuned, own.score, output.presence.sigmoid() * output.confidence.sigmoid()
        )
        found = presence >= self.config.calibration.threshold
        prediction = own._replace(
            best=best,
            box=boxes.gather(proposals.boxes, best[:, None])[:, 0],
            score=torch.where(found, score, torch.minimum(score, presence.clamp(max=0).sigmoid())),
            found=found,
            presence=presence,
        )
        if ranking:
            ranking = ranking._replace(
                logits=torch.where(is_finetuned[:, None], ranking.logits, output.logits)
            )
        return ModelOutput(proposals, ranking, prediction)

    def rank(
        self, images: ImageFeatures, phrases: PhraseFeatures, proposals: Proposals
    ) -> ModelOutput:
        inputs = self.fuse(images, phrases)
        return self.decide(inputs, phrases, proposals)._replace(
            subject_stats=_compute_subject_stats(inputs)
        )

    def rank_instances(
        self, images: ImageFeatures, phrases: PhraseFeatures, instances: Proposals
    ) -> ModelOutput:
        """How well each of the subject's instances, found by other means, fits the rest of the phrase."""
        inputs = self.fuse(images, phrases)
        logits = instances.scores.logit(1e-4).clamp(min=1).masked_fill(~instances.valid, MASKED)
        inputs.grounded = inputs.grounded._replace(subjects=Instances(instances.boxes, logits))
        output = self._run_reasoner(inputs, instances)[1]
        return ModelOutput(instances._replace(scores=output.logits.softmax(1)))

    def detect_names(self, images: ImageFeatures, phrases: PhraseFeatures, k: int) -> ModelOutput:
        """Every match of plain names."""
        parse = Parse.from_features(phrases)
        scorer, subject = self.reasoner.instance_scorer, parse.pool_query(phrases, parser.SUBJECT)
        found = scorer(
            scorer.extract_candidates(images, subject, _get_patch_count(images, k))
        ).take_first(k)
        return ModelOutput(Proposals(found.boxes, found.logits.sigmoid(), found.logits > MASKED))

    def detect(self, images: ImageFeatures, phrases: PhraseFeatures, k: int) -> ModelOutput:
        inputs = self.fuse(images, phrases, k)
        found = inputs.grounded.subjects.take_first(k)
        matches = Proposals(found.boxes, found.logits.sigmoid(), found.logits > MASKED)
        # The rest of the phrase can only lower a match's score.
        judged, nothing = (
            matches.take_first(_JUDGED_MATCHES),
            torch.zeros_like(found.logits[:, :_JUDGED_MATCHES]),
        )
        grounded = inputs.grounded._replace(uses_heads=torch.zeros_like(inputs.is_finetuned))
        prediction: ReasonerOutput = self.reasoner(
            self.reasoner.extract_features(
                inputs, phrases, grounded, judged, nothing, nothing, nothing[:, 0]
            )
        )
        fits = (
            prediction.logits - prediction.logits.amax(1, keepdim=True)
        ).exp() * prediction.presence.sigmoid()[:, None]
        fits = F.pad(fits, (0, found.logits.shape[1] - fits.shape[1]))
        is_bare = inputs.grounded.parse.is_bare[:, None] > 0
        matches = matches._replace(
            scores=torch.where(is_bare, matches.scores, torch.minimum(matches.scores, fits))
        )
        if len(self.finetuned_ids) > 1:
            own = self.select_matches(inputs, k)
            count = min(own.valid.shape[1], matches.valid.shape[1])
            matches = Proposals(
                *(
                    torch.where(
                        inputs.is_finetuned.view(-1, *[1] * (reasoned.ndim - 1)), other, reasoned
                    )
                    for other, reasoned in zip(
                        own.take_first(count), matches.take_first(count), strict=True
                    )
                )
            )
        _, order = matches.scores.masked_fill(~matches.valid, -1).topk(matches.valid.shape[1])
        ordered = Proposals(
            boxes.gather(matches.boxes, order), *(part.gather(1, order) for part in matches[1:])
        )
        return ModelOutput(ordered)

    def embed_parts(self, phrases: PhraseFeatures) -> Tensor:
        assert phrases.fields is not None
        return parser.gather_queries(phrases, parser.get_part_spans(phrases.fields)[:, [0, 1, 3]])

    def score_regions(self, images: ImageFeatures, phrases: PhraseFeatures) -> Proposals:
        """For search, from an index's regions alone: the subject, its colour and its landmark."""
        assert images.patch_boxes is not None and images.patch_embeddings is not None
        parse, scorer = Parse.from_features(phrases), self.reasoner.instance_scorer
        subjects, landmarks = (
            scorer(scorer.extract_candidates(images, parse.pool_query(phrases, role), 24))
            for role in (parser.SUBJECT, parser.LANDMARK)
        )
        weights = compute_patch_weights(subjects.boxes, images.patch_boxes)
        colours = self.reasoner.colours
        colour = colours(
            colours.extract_features(phrases, parse, images.patch_embeddings, *weights)
        )
        landmark = landmarks.logits[:, :1].sigmoid() ** (
            parse.has_role(parser.LANDMARK)[:, None] / 2
        )
        fit = landmark * 1.3 / (1 + 0.3 / colour[..., 0].exp())
        fit = fit.masked_fill(parse.has_role(parser.NEGATION)[:, None] > 0, 1)
        return Proposals(subjects.boxes, subjects.logits.sigmoid() * fit, subjects.logits > MASKED)


def _get_patch_count(images: ImageFeatures, minimum: int) -> int:
    return max(minimum, _PATCH_COUNT if images.tile_embeddings is None else 2 * _PATCH_COUNT)


def _compute_subject_stats(inputs: ReasonerInputs) -> SubjectStats:
    """A fine-tuned subject gets no high-resolution pass."""
    subjects, is_finetuned = inputs.grounded.subjects, inputs.is_finetuned[:, None]
    corners = torch.where(is_finetuned[..., None], boxes.make_grid(1, is_finetuned), subjects.boxes)
    return SubjectStats(subjects.logits.sigmoid().masked_fill(is_finetuned, 1), corners)
