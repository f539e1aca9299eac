"""Grounds a phrase's parts: the instances of its subject and landmarks, and each box's appearance."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppgn.config import ReasonerConfig
from ppgn.detectors.base import compute_logits
from ppgn.modeling import parser, vocabulary
from ppgn.modeling.colours import COLOUR_SPELLINGS, COLOURS, ColourScorer
from ppgn.modeling.instance_scorer import Instances, InstanceScorer, extract_candidates
from ppgn.modeling.parser import Parse, ParseIndices, Parser
from ppgn.modeling.similarity import (
    LOGIT_SCALE,
    MIN_LOGIT,
    compute_patch_weights,
    standardize_logits,
)
from ppgn.modeling.vocabulary import Names, Vocabulary
from refcore import boxes
from refcore.backbones.features import (
    SPANS,
    ImageFeatures,
    PhraseFeatures,
    WordTokens,
    get_all_patches,
    repeat_per_phrase,
)

MAX_INSTANCES = 16  # that the reasoner counts
_MAX_LANDMARKS = 4
_MAX_UNLISTED_NAME_WORDS = 2
_GROUP_MARGIN = 1.2  # logits below the best instance, down to which a group has members
_WITH, _PART = map(parser.CHOICES["relation"].index, ("with", "part"))


class LookupFields(NamedTuple):
    """The model's fields of `ParseIndices`. Of subject, landmark and second landmark where 3."""

    entries: Tensor  # [N,3] in the vocabulary
    noun_entries: Tensor  # [N,3] of each last word
    noun_spans: Tensor  # [N,2] the subject's last word, and that of the part with the colour
    colour: Tensor  # [N,1] its index plus 1, or 0
    uses_ranker: Tensor  # [N,1]
    is_name: Tensor  # [N,1]

    @classmethod
    def from_features(cls, phrases: PhraseFeatures) -> "LookupFields":
        assert phrases.fields is not None
        return cls(*parser.get_model_fields(phrases.fields).split([3, 3, 2, 1, 1, 1], 1))


class GroundedPhrase(NamedTuple):
    parse: Parse
    subjects: Instances
    landmarks: Instances  # [N,2,J,·]; the second is for "between"
    group: Tensor  # [N,4] around the probable instances of the subject
    is_plural: Tensor  # [N,1] 0 or 1, like the next three
    is_name: Tensor
    uses_ranker: Tensor
    is_kind_of_person: Tensor  # and nothing more: "baby"
    colour: Tensor  # [N,len(COLOURS)] one-hot, or zeros
    features: Tensor  # [N,PHRASE_FEATURES] without `uses_ranker`


class PartGrounder(nn.Module):
    colour_ids: Tensor  # the span id of each of COLOUR_SPELLINGS
    colour_numbers: Tensor

    def __init__(self, config: ReasonerConfig, word_width: int, embedding_width: int) -> None:
        super().__init__()
        self.parser = Parser(word_width)
        self.vocabulary = Vocabulary(config, embedding_width)
        self.instance_scorer = InstanceScorer(config.ablated)
        self.colours = ColourScorer(embedding_width)
        self.register_buffer("colour_ids", torch.zeros(len(COLOUR_SPELLINGS), dtype=torch.long))
        numbers = torch.tensor([*COLOUR_SPELLINGS.values()]) + 1
        self.register_buffer("colour_numbers", numbers, persistent=False)

    def parse(self, words: WordTokens) -> ParseIndices:
        """The parser's outputs and `LookupFields`."""
        roles, fields = self.parser.parse(words.embeddings, words.mask)
        prefix_ids = words.ids.cumsum(1)
        span_ids = torch.stack([words.ids, words.ids + F.pad(words.ids, (1, -1)), prefix_ids], -1)
        spans = parser.get_part_spans(fields)
        noun_spans = spans[:, :3] - spans[:, :3] % SPANS
        ids = span_ids.flatten(1).gather(1, torch.cat([spans[:, :4], noun_spans], 1))
        subject, landmarks, described, nouns, whole = self.vocabulary.find_entries(
            torch.cat([ids, prefix_ids[:, -1:]], 1)
        ).split([1, 2, 1, 3, 1], 1)
        subject = torch.where(whole > 0, whole, torch.where(described > 0, described, subject))

        relation = fields[:, len(parser.CHOICES) - 1, None]
        is_landmark, is_subject = roles == parser.LANDMARK, roles == parser.SUBJECT
        may_be_colour = (roles == parser.ATTRIBUTE) | (is_landmark & (relation == _WITH))
        numbers = ((words.ids[..., None] == self.colour_ids) * self.colour_numbers).amax(-1)
        first = (numbers * may_be_colour).clamp(max=1).argmax(1, keepdim=True)
        colour = (numbers * may_be_colour).gather(1, first)
        colour_span = noun_spans.gather(1, is_landmark.gather(1, first).long())

        flags = self.vocabulary.flags[torch.where(subject > 0, subject, nouns[:, :1])[:, 0]] > 0
        is_listed, is_tuned, is_person, is_clothing, is_familiar, is_finetuned = flags.split(1, 1)
        subject_length = is_subject.sum(1, keepdim=True)
        is_bare = roles.amax(1, keepdim=True) == parser.SUBJECT
        is_name = (is_bare & (subject_length <= _MAX_UNLISTED_NAME_WORDS)) | (
            (whole > 0) & (subject_length > 0)
        )
        # The ranker knows people's words for people, and any subject that it was fine-tuned on.
        is_name &= (is_tuned | ~is_person) & ~is_finetuned
        # It learned to tell large objects of a few categories apart: for "hand" it gives a person.
        is_part = relation == _PART
        has_landmark = is_landmark.any(1, keepdim=True)
        is_foreign = (is_clothing & is_part) | (
            ~(is_clothing | is_familiar) & (is_part | ~has_landmark)
        )
        uses_ranker = ~(is_name | (is_listed & is_foreign & (subject_length > 0)))
        lookup = [subject, landmarks, nouns, noun_spans[:, :1], colour_span, colour]
        return ParseIndices(roles, torch.cat([fields, *lookup, uses_ranker, is_name], 1))

    def prepare(self, images: ImageFeatures) -> ImageFeatures:
        scores, indices = self.vocabulary.rank_concepts(get_all_patches(images)[1])
        return images._replace(concept_scores=scores, concept_indices=indices)

    def look_up_names(self, phrases: PhraseFeatures, count: int) -> Names:
        """[N,count,·] of the subject and then the landmarks."""
        assert phrases.fields is not None
        fields, spans = LookupFields.from_features(phrases), parser.get_part_spans(phrases.fields)
        queries = parser.gather_queries(phrases, spans[:, :count])
        return self.vocabulary(queries, fields.entries[:, :count], fields.noun_entries[:, :count])

    def find_instances(self, images: ImageFeatures, names: Names, patch_count: int) -> Instances:
        """Of names [N,R,·] -> [N,R,M,·]."""
        flattened = Names(*(part.flatten(0, 1) for part in names))
        instances = self.instance_scorer(extract_candidates(images, flattened, patch_count))
        instances = instances.pad(min(patch_count, MAX_INSTANCES))  # a tiny input has too few
        return Instances(*(part.unflatten(0, names.flags.shape[:2]) for part in instances))

    def forward(self, phrases: PhraseFeatures, names: Names, found: Instances) -> GroundedPhrase:
        """`names` and the instances `found` are of all three parts."""
        parse, fields = self.parser.to_one_hot(phrases), LookupFields.from_features(phrases)
        subjects = Instances(found.boxes[:, 0], found.logits[:, 0])
        landmarks = Instances(*(part[:, 1:, :_MAX_LANDMARKS] for part in found))
        noun = parser.gather_queries(phrases, fields.noun_spans[:, :1])[:, 0]
        has_subject = parse.has_role[:, parser.SUBJECT, None]
        is_plural = (self.vocabulary.plural_probe(noun) > 0) * has_subject
        is_name, uses_ranker = fields.is_name.float(), fields.uses_ranker.float()
        numbers = torch.arange(1, len(COLOURS) + 1, device=noun.device)
        colour = (fields.colour == numbers).float()
        best_logits = found.logits[:, :2, 0].clamp(MIN_LOGIT, 6.0) / LOGIT_SCALE
        features = [
            parse.has_role[:, parser.SUBJECT :],
            parse.rank[:, 1:2],
            parse.rank[:, 2:].sum(1, keepdim=True),
            *(choice[:, 1:] for choice in parse[2:]),
            names.flags[:, 0, : vocabulary.IS_FAMILIAR],
            colour.sum(1, keepdim=True),
            is_plural,
            is_name,
            phrases.mask.sum(1, keepdim=True).float().log(),
            best_logits[:, :1],
            best_logits[:, 1:] * parse.has_role[:, parser.LANDMARK, None],
        ]
        members = subjects.logits >= subjects.logits[:, :1].clamp(max=0) - _GROUP_MARGIN
        group = boxes.enclose(subjects.boxes, members)
        is_person, is_finetuned = (
            names.flags[:, 0, vocabulary.IS_PERSON, None],
            names.flags[:, 0, vocabulary.IS_FINETUNED, None],
        )
        is_bare = 1 - parse.has_role[:, parser.ATTRIBUTE :].amax(1, keepdim=True)
        flags = is_plural, is_name, uses_ranker, is_person * is_bare * (1 - is_finetuned)
        return GroundedPhrase(
            parse, subjects, landmarks, group, *flags, colour, torch.cat(features, 1)
        )

    def pool_appearance(
        self, images: ImageFeatures, phrases: PhraseFeatures, names: Names, regions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For boxes [N,K,4]: the logits [N,K,4] of APPEARANCE_FEATURES, and colours [N,K,2C]."""
        assert phrases.fields is not None
        noun_spans = LookupFields.from_features(phrases).noun_spans
        spans = torch.cat([parser.get_part_spans(phrases.fields)[:, 3:4], noun_spans[:, 1:]], 1)
        prompts = parser.gather_queries(phrases, spans) + self.vocabulary.prompt_shift
        whole = phrases.sentence[:, None] * phrases.sentence.shape[1] ** -0.5
        # The subject, the whole phrase, the described subject, and the noun that has the colour.
        queries = torch.cat([names.queries[:, :1], whole, prompts], 1)
        patch_boxes, embeddings = get_all_patches(images)
        odds = compute_logits(queries, embeddings).float().clamp(MIN_LOGIT, 2.0).exp()  # [N,4,L]
        own, part = compute_patch_weights(regions, repeat_per_phrase(patch_boxes, regions))
        pooled = torch.cat([own @ odds[:, 1:3].mT, part @ odds[:, 1:3].mT], -1)
        colour_weights = torch.stack([own * odds[:, :1], (own + part) * odds[:, 3:]], 2)
        return (pooled + 1e-5).log(), self.colours.pool_colours(embeddings, colour_weights)

    def describe_boxes(
        self,
        images: ImageFeatures,
        phrases: PhraseFeatures,
        names: Names,
        grounded: GroundedPhrase,
        regions: Tensor,
    ) -> Tensor:
        """[N,K,APPEARANCE_FEATURES]."""
        logits, colours = self.pool_appearance(images, phrases, names, regions)
        colour_features = self.colours(colours, grounded.colour) / 2
        return torch.cat([standardize_logits(logits), colour_features], -1)
