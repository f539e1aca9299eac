"""Every instance of a name, each with the probability that it is one.

The network sees how the detector responds to a name, but never which name it is. So what it learns
on a few categories holds for the others.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppgn.detectors.base import compute_logits
from ppgn.modeling.feature_names import INSTANCE_FEATURES, make_feature_mask
from ppgn.modeling.similarity import LOGIT_SCALE, MIN_LOGIT
from ppgn.modeling.vocabulary import IS_PERSON, IS_TUNED, NARROWER, NEGATIVE, Names
from refcore import boxes
from refcore.backbones.features import ImageFeatures, get_all_patches
from refcore.heads.proposals import find_unsuppressed
from refcore.heads.word_encoder import MASKED

_SAME_OBJECT_IOU = 0.5
_MERGE_IOU = 0.65  # from which a weaker box moves a stronger one
_NARROWER_MARGIN = 1.0  # logits by which a narrower concept must exceed the name itself
# A name that a user asks for is present with this many times the odds of a name in training.
_PRIOR_RATIO = 5.0
# The detector gives "baby" and "woman" nearly equal logits, so a negative's lead counts for more.
_PERSON_MARGIN_WEIGHT = 3.0
_WIDTH = 48


class Instances(NamedTuple):
    """In descending order."""

    boxes: Tensor  # [N,M,4]
    logits: Tensor  # [N,M], MASKED at the padding

    def take_first(self, count: int) -> "Instances":
        return Instances(self.boxes[:, :count], self.logits[:, :count])

    def pad(self, min_count: int) -> "Instances":
        if (missing := min_count - self.logits.shape[1]) <= 0:
            return self
        padded_boxes = F.pad(self.boxes, (0, 0, 0, missing))
        return Instances(padded_boxes, F.pad(self.logits, (0, missing), value=MASKED))


class Candidates(NamedTuple):
    """Boxes before they are scored."""

    boxes: Tensor  # [N,M,4]
    features: Tensor  # [N,M,INSTANCE_FEATURES]
    penalty: Tensor  # [N,M] logits
    valid: Tensor  # [N,M] False where suppressed


class InstanceScorer(nn.Module):
    feature_mask: Tensor

    def __init__(self, ablated: tuple[str, ...]) -> None:
        super().__init__()
        mask = make_feature_mask(INSTANCE_FEATURES, ablated)
        self.register_buffer("feature_mask", mask, persistent=False)
        self.mlp = nn.Sequential(
            nn.Linear(len(INSTANCE_FEATURES), _WIDTH),
            nn.GELU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.GELU(),
            nn.Linear(_WIDTH, 1),
        )
        with torch.no_grad():  # untrained, it gives the detector's logit
            self.mlp.get_parameter("4.weight").zero_()
            self.mlp.get_parameter("4.bias").zero_()

    def forward(self, candidates: Candidates) -> Instances:
        logits, order = self.compute_logits(candidates).topk(candidates.valid.shape[1])
        # Bayes' rule, with the best instance's probability as that of the name's presence.
        probabilities = logits.sigmoid()
        posterior = _PRIOR_RATIO * probabilities / (1 + (_PRIOR_RATIO - 1) * probabilities[:, :1])
        logits = torch.where(logits > MASKED, posterior.logit(1e-7), MASKED)
        return Instances(boxes.gather(candidates.boxes, order), logits)

    def compute_logits(self, candidates: Candidates) -> Tensor:
        correction = self.mlp(candidates.features * self.feature_mask)[..., 0].float()
        logits = torch.add(
            candidates.features[..., 0] - candidates.penalty, correction, alpha=LOGIT_SCALE
        )
        return torch.where(candidates.valid, logits, MASKED)


def extract_candidates(images: ImageFeatures, names: Names, count: int) -> Candidates:
    """From the `count` patches that best match each of N names."""
    assert images.concept_scores is not None and images.concept_indices is not None
    patch_boxes, embeddings = get_all_patches(images)
    image_count, patch_count = patch_boxes.shape[:2]
    wordings = torch.stack([names.queries, names.prompts], 1)
    own = compute_logits(wordings, embeddings).amax(1).float()  # [N,L]
    relations = names.relations.view(image_count, -1, names.relations.shape[-1])  # [B,N/B,V]
    best_concepts = images.concept_indices[:, None, :, 0].expand(-1, relations.shape[1], -1)
    is_narrower = relations.gather(2, best_concepts) == NARROWER
    narrower = torch.where(is_narrower, images.concept_scores[:, None, :, 0], MASKED).flatten(0, 1)
    logits, patches = torch.maximum(own, narrower - _NARROWER_MARGIN).topk(min(count, patch_count))

    def gather_patches(table: Tensor) -> Tensor:  # [B,L,X] -> [N,M,X]
        index = patches.view(image_count, -1, 1).expand(-1, -1, table.shape[-1])
        return table.gather(1, index).view(*patches.shape, -1)

    selected, concept_logits = gather_patches(patch_boxes), gather_patches(images.concept_scores)
    concepts = gather_patches(images.concept_indices)
    is_negative = names.relations.gather(1, concepts.flatten(1)).view_as(concepts) == NEGATIVE
    # A negative that is not among the best concepts is below the last of them.
    negatives = torch.where(is_negative, concept_logits, concept_logits[..., -1:])

    iou = boxes.pairwise_iou(selected, selected)
    is_kept = (find_unsuppressed(iou > _SAME_OBJECT_IOU) > 0) & (logits > MIN_LOGIT)
    logits = logits.clamp(min=MIN_LOGIT)[..., None]
    weights = (iou > _MERGE_IOU) * (logits - logits[:, :1]).exp().mT
    merged = weights @ selected / (weights.sum(-1, keepdim=True) + 1e-20)

    levels = torch.stack([own.gather(1, patches), negatives.amax(-1), concept_logits[..., 0]], -1)
    margins = levels.clamp(min=MIN_LOGIT) - logits
    is_kind_of_person = names.flags[:, IS_PERSON, None] * (1 - names.flags[:, IS_TUNED, None])
    penalty = _PERSON_MARGIN_WEIGHT * is_kind_of_person * margins[..., 1].relu()
    features = [
        logits,
        margins,
        (boxes.get_size(merged) + 1e-3).log(),
        names.flags[:, None, :IS_PERSON].expand(-1, logits.shape[1], -1),
        torch.full_like(logits, float(images.tile_boxes is not None)),
        torch.full_like(logits, images.maps[0].shape[1] / 8 - 2),
    ]
    return Candidates(merged, torch.cat(features, -1), penalty, is_kept)
