"""What the heads return for a batch of N phrases."""

from typing import NamedTuple

from torch import Tensor

from mattnet import Ranking
from refcore.heads.proposals import Proposals, Suspects

SMALL_AREA = 0.012  # of the image: a smaller object needs the high-resolution pass


class Prediction(NamedTuple):
    best: Tensor  # [N] the index of the chosen proposal
    box: Tensor  # [N,4]
    score: Tensor  # [N] the calibrated probability that it is correct
    found: Tensor  # [N]
    confidence: Tensor  # [N] the logit that it is correct, if the object is present
    presence: Tensor  # [N] a logit
    detector_weight: Tensor | None = None  # [N] the detector's weight in place of the ranker's
    choice_logits: Tensor | None = None  # [N,K]
    score_logits: Tensor | None = None  # [N,K] each proposal's score, if it were chosen


class SubjectStats(NamedTuple):
    """Of the subject's instances in descending order, for the choice of resolution."""

    probabilities: Tensor  # [N,I]
    boxes: Tensor  # [N,I,4]


class ModelOutput(NamedTuple):
    proposals: Proposals
    ranking: Ranking | None = None
    prediction: Prediction | None = None
    suspects: Suspects | None = None
    box_by_k: Tensor | None = None  # [N,len(ks),4] the best box among each count of proposals
    subject_stats: SubjectStats | None = None
