"""Stage 1 and the ranker, as the papers have them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattnet import Ranker, Ranking
from ppgn.config import ModelConfig
from ppgn.modeling.outputs import ModelOutput, Prediction
from ppgn.proposer import Proposer
from refcore import boxes
from refcore.backbones.base import ImageEncoder
from refcore.backbones.features import ImageFeatures, PhraseFeatures
from refcore.errors import InputError
from refcore.heads.fusion import FusionEncoder, FusionInputs
from refcore.heads.proposals import FirstStage, Proposals, Targets
from sot_rerank import SotCnn, SotTrans

_FIRST_STAGES: dict[str, Any] = {"ppgn": Proposer, "sot-cnn": SotCnn, "sot-trans": SotTrans}


class Heads(nn.Module):
    """All that follows the encoders. It builds only the stages that `config.trained` names."""

    initial_match_count = 100  # `detect` runs with this many candidates, and a crowd with more
    final_match_score = math.inf  # a match with this score keeps it when a finer view adds others

    def __init__(self, config: ModelConfig, images: ImageEncoder, word_width: int) -> None:
        super().__init__()
        self.config = config
        self.fusion: Any = self.create_fusion(images, word_width)
        has_proposer, has_ranker = (stage in config.trained for stage in ("proposer", "ranker"))
        self.proposer = self.create_proposer(images.channels) if has_proposer else None
        self.ranker: Any = (
            self.create_ranker(images.channels) if config.ranker and has_ranker else None
        )

    def create_fusion(self, images: ImageEncoder, word_width: int) -> nn.Module:
        return FusionEncoder(word_width, self.config.word_encoder)

    def create_proposer(self, channels: list[int]) -> FirstStage:
        config = self.config
        return _FIRST_STAGES[config.proposer.kind](
            channels, config.word_encoder.width, config.proposer
        )

    def create_ranker(self, channels: list[int]) -> nn.Module:
        assert self.config.ranker
        return Ranker(channels, self.config.word_encoder.width, self.config.ranker)

    def prepare(self, images: ImageFeatures) -> ImageFeatures:
        """Add what depends on the image alone."""
        return images

    def fuse_words(self, images: ImageFeatures, phrases: PhraseFeatures) -> FusionInputs:
        """The inputs of stage 1 and the ranker."""
        return self.fusion(images, phrases)

    def fuse(self, images: ImageFeatures, phrases: PhraseFeatures) -> FusionInputs:
        """The inputs of every stage."""
        return self.fuse_words(images, phrases)

    def predict(
        self, images: ImageFeatures, phrases: PhraseFeatures, k: int, *ks: int
    ) -> ModelOutput:
        """The best of `k` proposals and, for a benchmark, of each of `ks`."""
        inputs = self.fuse(images, phrases)
        proposed = self.propose(inputs, max([k, *ks]))
        decided, *others = (
            self.decide(inputs, phrases, proposed.proposals.take_first(count)) for count in (k, *ks)
        )
        if not ks:
            return proposed._replace(ranking=decided.ranking, prediction=decided.prediction)
        box_by_k = torch.stack([other.prediction.box for other in others if other.prediction], 1)
        return proposed._replace(prediction=decided.prediction, box_by_k=box_by_k)

    def generate(self, images: ImageFeatures, phrases: PhraseFeatures, k: int) -> ModelOutput:
        return self.propose(self.fuse(images, phrases), k)

    def rank(
        self, images: ImageFeatures, phrases: PhraseFeatures, proposals: Proposals
    ) -> ModelOutput:
        return self.decide(self.fuse(images, phrases), phrases, proposals)

    def detect(self, images: ImageFeatures, phrases: PhraseFeatures, k: int) -> ModelOutput:
        proposer = self.get_first_stage()
        return ModelOutput(proposer.select_matches(proposer(self.fuse(images, phrases)), k))

    def is_crowd(self, scores: Any, prior_ratio: float) -> bool:
        """From the array of one phrase's `detect` scores."""
        return bool((scores > 0.1 * prior_ratio).sum() >= 30)

    def get_first_stage(self) -> Any:
        if self.proposer is None:
            raise InputError("this model is a ranker alone: it can only `rank` given boxes")
        return self.proposer

    def propose(self, inputs: FusionInputs, k: int) -> ModelOutput:
        proposer = self.get_first_stage()
        predicted = proposer(inputs)
        # A smaller K gives a prefix of the model's own K, so that the lists nest.
        proposals = proposer.propose(predicted, max(k, self.config.k)).take_first(k)
        return ModelOutput(proposals, suspects=predicted.suspects)

    def decide(
        self, inputs: FusionInputs, phrases: PhraseFeatures, proposals: Proposals
    ) -> ModelOutput:
        ranking: Ranking | None = self.ranker(inputs, proposals) if self.ranker else None
        return ModelOutput(proposals, ranking, self.choose_proposal(inputs, proposals, ranking))

    def choose_proposal(
        self, inputs: FusionInputs, proposals: Proposals, ranking: Ranking | None
    ) -> Prediction:
        probability = ranking.logits.softmax(1) if ranking else proposals.scores * proposals.valid
        best = probability.argmax(1, keepdim=True)
        box = boxes.gather(proposals.boxes, best)
        is_duplicate = boxes.pairwise_iou(box, proposals.boxes)[:, 0] >= boxes.IOU_THRESHOLD
        confidence = (probability * is_duplicate).sum(1).logit(1e-4)
        presence = self.predict_presence(inputs, box[:, 0], confidence)
        weights = self.config.calibration
        logit = weights.confidence * confidence + weights.presence * F.logsigmoid(presence)
        score, found = (logit + weights.bias).sigmoid(), presence >= weights.threshold
        return Prediction(best[:, 0], box[:, 0], score, found, confidence, presence)

    def predict_presence(self, inputs: FusionInputs, box: Tensor, confidence: Tensor) -> Tensor:
        """A logit [N]. The papers' models have only their confidence among the proposals."""
        return confidence

    def compute_finetuning_losses(
        self, inputs: Any, predicted: Any, targets: Targets, teacher: Any
    ) -> dict[str, Tensor]:
        """Of a subclass's own outputs. `teacher` has the starting heads, inputs and predictions."""
        return {}
