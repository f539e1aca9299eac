"""The heads of a model on a detector: stage 1 and the ranker, then the reasoner's decision."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppgn.config import ModelConfig
from ppgn.detectors.base import Detector
from ppgn.modeling.crop_scorer import CropScorer
from ppgn.modeling.detector_heads import DetectorHeads
from ppgn.modeling.grounding import MAX_INSTANCES, GroundedPhrase, PartGrounder
from ppgn.modeling.instance_scorer import Instances
from ppgn.modeling.outputs import SMALL_AREA, ModelOutput, Prediction, SubjectStats
from ppgn.modeling.parser import ATTRIBUTE, LANDMARK, ParseIndices, gather_queries, get_part_spans
from ppgn.modeling.parts import ParsedPhrase
from ppgn.modeling.reasoner import ProposalFeatures, Reasoner, ReasonerOutput
from ppgn.modeling.similarity import MIN_LOGIT, DetectorInputs
from ppgn.modeling.vocabulary import Names
from refcore import boxes
from refcore.backbones.base import ImageEncoder
from refcore.backbones.features import ImageFeatures, PhraseFeatures, WordTokens
from refcore.heads.proposals import Proposals, cluster_top_k
from refcore.heads.word_encoder import MASKED

PATCH_COUNT = 48  # of each view: the best for a name, among which its instances are sought
# The instances' share of the proposals' probability, and its increase where they decide.
_INSTANCE_SHARE, _DECIDING_SHARE = 0.15, 0.7
_CROWD_SIZE = 10
_PRESENCE_SLACK = 1.0  # logits by which a kind of person may exceed its best instance
_CONFIDENT, _PLAUSIBLE = 0.6, 0.2  # probabilities of being an instance
# If a plausible instance is this large, only an ordinal is likely to refer to a small one.
_SALIENT_AREA = 2 * SMALL_AREA
_REGION_PATCH_COUNT = 24  # in search
_COLOUR_MIDPOINT = 0.3  # the probability of a colour at which search halves a score
_LANDMARK_EXPONENT = 0.5  # landmarks are often scenery, which the detector scores low


@dataclass
class ReasonerInputs(DetectorInputs):
    names: Names  # [N,3,·]
    grounded: GroundedPhrase


class ReasoningHeads(DetectorHeads):
    initial_match_count = PATCH_COUNT
    final_match_score = 0.5

    def __init__(self, config: ModelConfig, images: ImageEncoder, word_width: int) -> None:
        super().__init__(config, images, word_width)
        assert config.reasoner and images.embedding_width
        self.grounder = PartGrounder(config.reasoner, word_width, images.embedding_width)
        self.reasoner = Reasoner(config.reasoner.ablated)
        self.crop_scorer = CropScorer(config.reasoner.names) if config.reasoner.crops else None

    @property
    def concept_queries(self) -> Tensor:
        return self.grounder.vocabulary.concept_queries

    def parse(self, words: WordTokens) -> ParseIndices:
        return self.grounder.parse(words)

    def embed_vocabulary(self, detector: Detector) -> None:
        """This format stores all of its tables."""

    def is_crowd(self, scores: Any, prior_ratio: float) -> bool:
        """Several patches predict each object, so a few objects use up the candidates."""
        min_score = max(0.01 * prior_ratio, scores[0] / 10)
        return bool(len(scores) >= _CROWD_SIZE and scores[_CROWD_SIZE - 1] > min_score)

    def needs_high_resolution(self, stats: Any, phrase: ParsedPhrase, tile_count: int) -> bool:
        """From one phrase's `SubjectStats` as arrays. `tile_count` is above 1 for a large image."""
        best, rank = stats.probabilities[0], phrase.fields[0]
        if not phrase.parts.subject:
            return False
        areas: Any = boxes.get_area(stats.boxes)
        if phrase.is_name:  # it started at high resolution, so only tiles remain
            return bool(best < _CONFIDENT or areas[0] < SMALL_AREA / 8)
        if best < _CONFIDENT and tile_count > 1:
            return True
        plausible = areas[stats.probabilities > max(0.1, 0.3 * best)]
        if rank <= 1 and plausible.max(initial=0) > _SALIENT_AREA:
            return False
        is_small = areas[0] < SMALL_AREA and best > _PLAUSIBLE
        return bool(is_small or (rank and plausible.min(initial=1) < SMALL_AREA))

    def prepare(self, images: ImageFeatures) -> ImageFeatures:
        return self.grounder.prepare(images)

    def fuse(self, images: ImageFeatures, phrases: PhraseFeatures) -> ReasonerInputs:
        fused: Any = self.fuse_words(images, phrases)
        names = self.grounder.look_up_names(phrases, 3)
        instances = self.grounder.find_instances(images, names, get_patch_count(images))
        grounded = _limit_instances(self.grounder(phrases, names, instances))
        return ReasonerInputs(images, fused.words, fused.similarity, names, grounded)

    def propose(self, inputs: Any, k: int) -> ModelOutput:
        """Stage 1's boxes, the subject's instances and a plural's group, in one list."""
        proposer, grounded = self.get_first_stage(), inputs.grounded
        predicted, subjects = proposer(inputs), grounded.subjects
        instances_decide = torch.maximum(
            1 - grounded.uses_ranker, grounded.parse.rank[:, 2:].sum(1, keepdim=True)
        )
        share = (_INSTANCE_SHARE + _DECIDING_SHARE * instances_decide).clamp(min=grounded.is_name)
        of_instances = F.logsigmoid(subjects.logits).log_softmax(1)
        of_instances = torch.cat([of_instances, grounded.is_plural.log() - 1], 1)
        proposals = cluster_top_k(
            torch.cat([predicted.decode_boxes(), subjects.boxes, grounded.group[:, None]], 1),
            torch.cat([predicted.log_confidence + (-share).log1p(), of_instances + share.log()], 1),
            max(k, self.config.k),
            proposer.anchor_config.nms,
            proposer.anchor_config.min_side * (1 - grounded.is_name),
        )
        stats = _compute_subject_stats(grounded)
        return ModelOutput(
            proposals.take_first(k), suspects=predicted.suspects, subject_stats=stats
        )

    def extract_features(
        self,
        images: ImageFeatures,
        phrases: PhraseFeatures,
        names: Names,
        grounded: GroundedPhrase,
        proposals: Proposals,
        ranker_logits: Tensor,
    ) -> ProposalFeatures:
        regions = torch.cat([proposals.boxes, grounded.subjects.boxes], 1)
        appearance = self.grounder.describe_boxes(images, phrases, names, grounded, regions)
        return ProposalFeatures(grounded, proposals, ranker_logits.log_softmax(1), appearance)

    def rank_proposals(self, inputs: Any, proposals: Proposals) -> tuple[Any, Tensor]:
        """The ranker's output, if there is one, and the logits [N,K] that the reasoner reads."""
        if ranking := self.ranker and self.ranker(inputs, proposals):
            return ranking, ranking.logits
        return None, torch.where(proposals.valid, (proposals.scores.abs() + 1e-6).log(), MASKED)

    def decide(self, inputs: Any, phrases: PhraseFeatures, proposals: Proposals) -> ModelOutput:
        ranking, ranker_logits = self.rank_proposals(inputs, proposals)
        features = self.extract_features(
            inputs.images, phrases, inputs.names, inputs.grounded, proposals, ranker_logits
        )
        prediction = self.make_prediction(features, self.reasoner(features), phrases.logit_offset)
        ranking = ranking and ranking._replace(logits=prediction.choice_logits)
        return ModelOutput(proposals, ranking, prediction)

    def make_prediction(
        self, features: ProposalFeatures, output: ReasonerOutput, offset: Tensor | None
    ) -> Prediction:
        """A name's score is the instance scorer's, so that `detect_names` gives the same."""
        grounded, threshold = features.grounded, self.config.calibration.threshold
        is_name, is_ranked = grounded.is_name > 0, grounded.uses_ranker > 0
        named = torch.where(features.proposals.valid, output.instance_logits, MASKED)
        # People's rows give a whole person for "the left hand", so without the ranker, whose
        # subjects they fit, a box must also be an instance of the subject.
        of_instance = F.logsigmoid(named)
        logits = torch.where(
            is_ranked, output.logits, output.logits + of_instance.clamp(min=MIN_LOGIT)
        )
        lead = logits - logits.amax(1, keepdim=True)
        confidence = F.logsigmoid(output.confidence)[:, None]
        confidence = torch.where(is_ranked, confidence, confidence.maximum(of_instance))
        presence = _sharpen_presence(output.presence)[:, None]
        best_named = named.amax(1, keepdim=True)
        presence = torch.where(
            grounded.is_kind_of_person > 0, presence.minimum(best_named + _PRESENCE_SLACK), presence
        )
        described = (F.logsigmoid(presence) + confidence + lead).exp().logit(1e-7)
        score_logits = torch.where(is_name, named, described)
        presence = torch.where(is_name, best_named, presence)[:, 0]
        if offset is not None:
            score_logits, presence = score_logits + offset[:, None], presence + offset
        # No proposal is chosen that is refused while another is not.
        is_eligible = score_logits >= score_logits.amax(1, keepdim=True).clamp(max=threshold)
        choice_logits = torch.where(is_eligible, lead, lead + MASKED / 500 * is_name)
        best = torch.where(is_eligible, lead, 2 * MASKED).argmax(1, keepdim=True)
        score_logit = score_logits.gather(1, best)[:, 0]
        return Prediction(
            best[:, 0],
            boxes.gather(features.proposals.boxes, best)[:, 0],
            score_logit.sigmoid(),
            score_logit >= threshold,
            output.confidence,
            torch.maximum(presence, score_logit),
            1 - grounded.uses_ranker[:, 0],
            choice_logits,
            score_logits,
        )

    def rank(
        self, images: ImageFeatures, phrases: PhraseFeatures, proposals: Proposals
    ) -> ModelOutput:
        inputs = self.fuse(images, phrases)
        stats = _compute_subject_stats(inputs.grounded)
        return self.decide(inputs, phrases, proposals)._replace(subject_stats=stats)

    def rank_instances(
        self, images: ImageFeatures, phrases: PhraseFeatures, instances: Proposals
    ) -> ModelOutput:
        """How well each instance of the subject, from a class head, fits the rest of the phrase."""
        inputs = self.fuse(images, phrases)
        logits = torch.where(instances.valid, instances.scores.logit(1e-4).clamp(min=1), MASKED)
        grounded = inputs.grounded._replace(subjects=Instances(instances.boxes, logits))
        ranker_logits = self.rank_proposals(inputs, instances)[1]
        output: ReasonerOutput = self.reasoner(
            self.extract_features(images, phrases, inputs.names, grounded, instances, ranker_logits)
        )
        return ModelOutput(instances._replace(scores=output.logits.softmax(1)))

    def detect_names(self, images: ImageFeatures, phrases: PhraseFeatures, k: int) -> ModelOutput:
        """Every instance of each phrase's subject, among the best `k` patches of each view."""
        names = self.grounder.look_up_names(phrases, 1)
        found = self.grounder.find_instances(images, names, get_patch_count(images, k))
        return ModelOutput(_to_matches(found, phrases))

    def detect(self, images: ImageFeatures, phrases: PhraseFeatures, k: int) -> ModelOutput:
        """The subject's instances. The rest of the phrase can only lower their scores."""
        names = self.grounder.look_up_names(phrases, 3)
        found = self.grounder.find_instances(images, names, get_patch_count(images, k))
        matches, grounded = _to_matches(found, phrases), self.grounder(phrases, names, found)
        grounded = _limit_instances(grounded)._replace(uses_ranker=0 * grounded.uses_ranker)
        output: ReasonerOutput = self.reasoner(
            self.extract_features(images, phrases, names, grounded, matches, 0 * matches.scores)
        )
        lead = output.logits - output.logits.amax(1, keepdim=True)
        fit = lead.exp() * _sharpen_presence(output.presence).sigmoid()[:, None]
        is_described = grounded.parse.has_role[:, ATTRIBUTE:].amax(1, keepdim=True) > 0
        scores = torch.where(is_described, torch.minimum(matches.scores, fit), matches.scores)
        return ModelOutput(matches._replace(scores=scores))

    def embed_parts(self, phrases: PhraseFeatures) -> Tensor:
        """For search: the queries [N,3,E] of the subject, the landmark and the described subject."""
        assert phrases.fields is not None
        described = gather_queries(phrases, get_part_spans(phrases.fields)[:, 3:4])
        described = described + self.grounder.vocabulary.prompt_shift
        return torch.cat([self.grounder.look_up_names(phrases, 2).queries, described], 1)

    def score_regions(self, images: ImageFeatures, phrases: PhraseFeatures) -> Proposals:
        """For search, from an index's regions alone: the subject, its colour and its landmark."""
        images, names = self.prepare(images), self.grounder.look_up_names(phrases, 3)
        found = self.grounder.find_instances(images, names, _REGION_PATCH_COUNT)
        matches, grounded = _to_matches(found, phrases), self.grounder(phrases, names, found)
        colours = self.grounder.pool_appearance(images, phrases, names, matches.boxes)[1]
        colour = self.grounder.colours(colours, grounded.colour)[..., 0].exp()
        landmark = grounded.landmarks.logits[:, 0, :1].sigmoid() ** _LANDMARK_EXPONENT
        landmark = torch.where(grounded.parse.has_role[:, LANDMARK, None] > 0, landmark, 1)
        fit = landmark * (1 + _COLOUR_MIDPOINT) * colour / (colour + _COLOUR_MIDPOINT)
        is_negated = grounded.parse.has_role[:, -1:] > 0
        return matches._replace(scores=matches.scores * torch.where(is_negated, 1, fit))


def get_patch_count(images: ImageFeatures, per_view: int = PATCH_COUNT) -> int:
    return per_view if images.tile_boxes is None else max(per_view, 2 * PATCH_COUNT)


def _sharpen_presence(logits: Tensor) -> Tensor:
    """So that one threshold on the score separates absent objects from uncertain boxes."""
    return 2 * logits + 1


def _limit_instances(grounded: GroundedPhrase) -> GroundedPhrase:
    return grounded._replace(subjects=grounded.subjects.take_first(MAX_INSTANCES))


def _to_matches(found: Instances, phrases: PhraseFeatures) -> Proposals:
    logits = found.logits[:, 0]
    offset = 0 if phrases.logit_offset is None else phrases.logit_offset[:, None]
    return Proposals(found.boxes[:, 0], (logits + offset).sigmoid(), logits > MASKED)


def _compute_subject_stats(grounded: GroundedPhrase) -> SubjectStats:
    subjects = grounded.subjects
    return SubjectStats(subjects.logits.sigmoid(), subjects.boxes)
