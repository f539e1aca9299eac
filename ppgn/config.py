"""What a grounding model is, and the recipe that trains one."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from mattnet import RankerConfig
from ppgn.detectors.owl_image import OwlImageConfig
from ppgn.detectors.owl_siglip import OwlWithSiglipConfig
from ppgn.detectors.owl_text import OwlPhraseConfig
from ppgn.proposer import ProposerConfig
from refcore.backbones.base import PretrainedFiles
from refcore.backbones.bert import BertConfig
from refcore.backbones.darknet import DarknetConfig
from refcore.backbones.recurrent import RecurrentConfig
from refcore.backbones.siglip.image import SIGLIP, SiglipImageConfig
from refcore.backbones.timm_image import TimmConfig
from refcore.config import Config
from refcore.errors import InputError
from refcore.heads.word_encoder import WordEncoderConfig
from refcore.images.augmentation import Augmentation
from refcore.training.optimization import TrainConfig
from sot_rerank import SotCnnConfig, SotTransConfig

Stage = Literal["proposer", "ranker"]
AnyImageEncoder = Annotated[
    OwlImageConfig | OwlWithSiglipConfig | SiglipImageConfig | DarknetConfig | TimmConfig,
    Field(discriminator="kind"),
]
AnyPhraseEncoder = Annotated[
    OwlPhraseConfig | BertConfig | RecurrentConfig, Field(discriminator="kind")
]


class ClassesConfig(Config):
    names: tuple[str, ...] = Field(min_length=1)  # normalized
    unused: tuple[str, ...] = ()  # of those, the ones that the model knew better before


class DetectorAnchorConfig(Config):
    sources: Literal["both", "kmeans", "backbone"] = "both"  # which anchors may be proposed


class DetectorProposerConfig(DetectorAnchorConfig, ProposerConfig):
    pass


class DetectorSotCnnConfig(DetectorAnchorConfig, SotCnnConfig):
    pass


class DetectorRankerConfig(RankerConfig):
    # What it takes from a detector: each word's similarity, the phrase's, and context boxes.
    cues: tuple[Literal["words", "phrase", "landmarks"], ...] = ("words", "phrase", "landmarks")


class DataConfig(Config):
    phrases_per_step: PositiveInt = 64  # in each process, without rehearsal
    phrases_per_image: PositiveInt = 16  # at most
    ranker_phrases_per_image: PositiveInt = (
        8  # if it trains apart; they are one another's negatives
    )
    rehearsal: NonNegativeFloat = 0.25  # model-labelled rows for each given one
    mirror: bool = True
    augmentation: Augmentation = "none"  # needs an image encoder that is not frozen
    held_out: float = Field(
        default=0.15, ge=0, lt=1
    )  # the fraction of the images kept for calibration
    most_held_out: PositiveInt = 70  # images
    refusals: float = Field(default=0.025, ge=0, lt=1)  # of held-out objects that are there
    cache_gigabytes: PositiveFloat = 20


class Calibration(Config):
    """Without a reasoner: score = σ(confidence·logit(P(best box)) + presence·log P(present) + bias)."""

    confidence: float = 1.0
    presence: float = 0.0
    bias: float = 0.0
    # `found` is a logit at or above this: the score's, or in a legacy or paper model presence's.
    threshold: float = -1000.0
    siglip_weight: NonNegativeFloat = 0.5  # in a legacy model, beside the ranker's logits
    match_threshold: float = Field(default=0.3, ge=0, le=1)  # the lowest score that `--all` gives

    @property
    def redaction_threshold(self) -> float:
        """Redaction favours recall, since a missed object is the harm."""
        return self.match_threshold / 2


class ReasonerConfig(Config):
    names: NonNegativeInt = 0  # concepts in its vocabulary; set by training, like the next
    spellings: NonNegativeInt = 0
    taught: tuple[str, ...] = ()  # the subjects that fine-tuning added
    words: tuple[str, ...] = ()  # of its training rows, that are in no dictionary but are no typos
    closer_look: bool = True  # the high-resolution pass
    crops: NonNegativeInt = 0  # the best proposals whose crops SigLIP scores
    ablated: tuple[str, ...] = ()  # features that are replaced by zero


class LegacyConfig(Config):
    plain_names: bool = True  # each stage mixes in the detector's own answer


class ModelConfig(Config):
    task: Literal["grounding"] = "grounding"
    preset: str
    about: str = ""
    image: AnyImageEncoder = OwlImageConfig()
    text: AnyPhraseEncoder = OwlPhraseConfig()
    word_encoder: WordEncoderConfig = WordEncoderConfig()
    proposer: DetectorProposerConfig | DetectorSotCnnConfig | SotTransConfig = Field(
        default=DetectorProposerConfig(), discriminator="kind"
    )
    ranker: DetectorRankerConfig | None = DetectorRankerConfig()
    reasoner: ReasonerConfig | None = None  # of a model on a detector
    classes: tuple[ClassesConfig, ...] = ()  # of each data set that it has learned, the latest last
    legacy: LegacyConfig | None = None  # set for a model on a detector of format 1 or 2
    k: int = Field(default=12, ge=1, le=1000)
    calibration: Calibration = Calibration()
    trained: tuple[Stage, ...] = ()  # which have weights
    trained_on: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _validate_siglip(self) -> Self:
        if self.image.has_siglip and not self.legacy:
            raise ValueError(
                f"image.kind={self.image.kind} cannot be trained; to add SigLIP, set reasoner.crops=3"
            )
        return self

    @property
    def open_vocabulary(self) -> bool:
        return self.image.space is not None and self.image.space == self.text.space

    @property
    def span_count(self) -> int:
        return self.text.spans if isinstance(self.text, OwlPhraseConfig) else 0

    @property
    def uses_siglip(self) -> bool:
        return self.image.has_siglip or bool(self.reasoner and self.reasoner.crops)

    @property
    def pretrained_files(self) -> tuple[PretrainedFiles, ...]:
        files = *self.image.pretrained_files, *self.text.pretrained_files
        return tuple(dict.fromkeys([*files, *[SIGLIP] * self.uses_siglip]))


class Recipe(Config):
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    ranker_train: TrainConfig | None = None  # if set, the ranker is trained after stage 1
    reasoner_train: TrainConfig = TrainConfig(
        epochs=12, min_steps=0, learning_rate=5e-3, validations=1, mixed_precision="no"
    )
    parser_train: TrainConfig = TrainConfig(  # for a detector other than the shipped parser's
        min_steps=9000, learning_rate=3e-3, clip_norm=1, validations=1, mixed_precision="no"
    )
    stages: Literal["both", "proposer", "ranker", "reasoner"] = "both"  # "both" is all


class Preset(Recipe, ModelConfig):
    """Both together, as training and its `--set` take them."""

    @property
    def trains_decision_stage(self) -> bool:
        """Fine-tuning keeps the reasoner and the instance scorer that it starts from."""
        is_new = self.stages == "reasoner" or not (self.reasoner and self.reasoner.names)
        return bool(self.reasoner and not self.legacy and is_new)

    def list_stages(self) -> tuple[Stage, ...]:
        """Which of stage 1 and the ranker this run trains."""
        if self.stages == "reasoner":
            return ()
        if self.stages == "both":
            return ("proposer", "ranker") if self.ranker else ("proposer",)
        if self.stages == "ranker" and not self.ranker:
            raise InputError(f"{self.preset} has no ranker to train")
        if (
            self.stages == "ranker"
            and self.ranker
            and self.ranker.boxes == "proposals"
            and "proposer" not in self.trained
        ):
            raise InputError(
                "a ranker alone needs proposals: start --from a model with stage 1, or --set ranker.boxes=labelled"
            )
        return (self.stages,)
