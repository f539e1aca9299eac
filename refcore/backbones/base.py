"""What every image encoder and phrase encoder offers."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from refcore.backbones.features import ImageFeatures, PhraseFeatures
from refcore.backbones.quantized_cache import load_quantized_encoder
from refcore.config import Config
from refcore.images.transform import Padding
from refcore.io import hub
from refcore.runtime import int8
from refcore.runtime.devices import Precision


class PretrainedFiles(NamedTuple):
    """Files that come from their publisher, and are not saved with a model."""

    directory: str  # in a model directory that holds a copy
    repository: str
    revision: str | None
    files: tuple[str, ...]


class WeightsSource(NamedTuple):
    """Where an encoder's weights come from.

    "pretrained" starts a training run. "published" fills only the encoders that a model directory
    does not store. "random" touches neither network nor disk, and is for timing.
    """

    weights: Literal["pretrained", "published", "random"]
    model: Path | None = None
    quantized: bool = False  # the encoders will run so

    def get_file(self, published: PretrainedFiles, name: str) -> Path:
        if self.model and (self.model / published.directory).is_dir():
            return self.model / published.directory / name
        return hub.fetch_file(published.repository, name, published.revision)

    def load_encoder[E: nn.Module](
        self, make: Callable[[], E], published: PretrainedFiles, packs: bool = False
    ) -> E:
        """A frozen module that has `load_pretrained`. One that `packs` has `get_quantizable_modules` too."""
        if self.weights == "random":
            return make().requires_grad_(False)
        source = self.get_file(published, "model.safetensors")

        def load() -> Any:
            with torch.device("meta"):
                encoder: Any = make()
            encoder.load_pretrained(hub.read_tensors(source))
            return encoder

        return (
            load_quantized_encoder(make, load, source) if packs and self.quantized else load()
        ).requires_grad_(False)

    def copy_files(self, parts: Iterable[PretrainedFiles], target: Path) -> None:
        """Put the files into the model directory `target`, so that it needs no network."""
        for part in set(parts):
            (target / part.directory).mkdir(exist_ok=True)
            for name in part.files:
                shutil.copyfile(self.get_file(part, name), target / part.directory / name)


class EncoderConfig(Config):
    space: ClassVar[str | None] = (
        None  # an image and a phrase encoder of one space give similarities
    )

    @property
    def pretrained_files(self) -> tuple[PretrainedFiles, ...]:
        return ()


class ImageEncoderConfig(EncoderConfig):
    scales: ClassVar[int] = 3
    supports_int8: ClassVar[bool] = False
    has_siglip: ClassVar[bool] = False

    size: int = Field(default=544, ge=32, le=2048, multiple_of=32)
    letterbox: bool = False

    def build(self, source: WeightsSource) -> "ImageEncoder":
        raise NotImplementedError

    @property
    def padding(self) -> Padding:
        return "centre" if self.letterbox else "none"

    def get_training_encoder(
        self, encoder: "ImageEncoder"
    ) -> tuple["ImageEncoder", "ImageEncoderConfig"]:
        """The part whose features a loss reads."""
        return encoder, self


class PhraseEncoderConfig(EncoderConfig):
    def build(self, source: WeightsSource) -> "PhraseEncoder":
        raise NotImplementedError


class Encoder(nn.Module):
    """A frozen encoder is read from its publisher's files and is not saved with the model."""

    frozen: bool = False
    precision: Precision = "float32"

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def set_frozen(self, frozen: bool) -> Self:
        self.frozen = frozen
        return self.requires_grad_(not frozen)

    def set_precision(self, precision: Precision) -> None:
        """Speed up a frozen encoder. It can be done once, on the device where it will run."""
        self.precision = precision
        if precision == "int8":
            int8.quantize_layers(self, self.get_quantizable_modules())
        for part in self.get_quantizable_modules() if precision == "bfloat16" else ():
            part.to(torch.bfloat16)

    def get_quantizable_modules(self) -> list[nn.Module]:
        """The parts that may run in lower precision."""
        return []


class ImageEncoder(Encoder):
    channels: list[int]  # at each scale, coarsest first
    patch_size: int | None = None  # of an encoder that takes a `TokenCache`
    embedding_width: int | None = None  # E, for an open-vocabulary encoder
    siglip_width: int | None = None  # S, with a second backbone

    def forward(self, pixels: Tensor) -> ImageFeatures:
        """[B,3,S,S] uint8 -> float32 features."""
        raise NotImplementedError


class PhraseEncoder(Encoder):
    width: int

    def encode(self, phrases: Sequence[str], multiple: int = 1) -> PhraseFeatures:
        """Normalized phrases -> float32 features, padded to a multiple of `multiple` words."""
        raise NotImplementedError

    def tokenize(self, phrase: str) -> list[str]:
        """What each position of the features stands for."""
        return phrase.split()

    def precompute(self, phrases: Sequence[str], cached: Callable[..., Any]) -> None:
        """Get ready for these phrases to recur. `cached` is `TensorCache.embed_in_chunks`."""


class PixelNormalization(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("deviation", deviation)):
            channels = torch.tensor(values, dtype=torch.float32, device="cpu")[:, None, None] * 255
            self.register_buffer(name, channels, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean).div_(self.deviation)
