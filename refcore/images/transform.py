"""The mapping between an image's pixels and a network's square input."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# "none" stretches the image. The others keep its aspect ratio, with the image in that position.
Padding = Literal["none", "centre", "top-left"]

MEAN_COLOUR = (124, 116, 104)
_FILL_COLOURS = {"centre": MEAN_COLOUR, "top-left": (0, 0, 0)}


@dataclass(frozen=True)
class ImageTransform:
    """Input coordinates run from 0 to 1."""

    width: int  # of the upright image
    height: int
    padding: Padding = "none"

    @property
    def padded_size(self) -> tuple[int, int]:
        longer = max(self.width, self.height)
        return (self.width, self.height) if self.padding == "none" else (longer, longer)

    @cached_property
    def _scale_and_shift(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        scale = np.array(self.padded_size * 2, dtype=np.float64)
        return scale, (scale - (self.width, self.height) * 2) / 2 * (self.padding == "centre")

    @cached_property
    def _max_coordinates(self) -> NDArray[np.float64]:
        return np.array((self.width, self.height) * 2, dtype=np.float64)

    def to_input(self, boxes: Any) -> NDArray[np.float32]:
        """Boxes in the image's pixels -> 0..1."""
        scale, shift = self._scale_and_shift
        return ((np.reshape(boxes, (-1, 4)) + shift) / scale).astype(np.float32)

    def to_pixels(self, boxes: Any) -> NDArray[np.float64]:
        """Boxes in 0..1 -> the image's pixels, clipped to it."""
        scale, shift = self._scale_and_shift
        return np.minimum(np.maximum(boxes * scale - shift, 0.0), self._max_coordinates)

    def resize(self, image: Image.Image, side: int) -> Image.Image:
        """The square input of `side` pixels. `image` may be a reduced copy."""
        x1, y1, x2, y2 = self.to_input([0, 0, self.width, self.height])[0] * side
        size = max(1, round(x2 - x1)), max(1, round(y2 - y1))
        return self.pad(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3.0))

    def pad(self, image: Image.Image) -> Image.Image:
        if self.padding == "none":
            return image
        side = max(image.size)
        canvas = Image.new("RGB", (side, side), _FILL_COLOURS[self.padding])
        margins = ((side - length) // 2 * (self.padding == "centre") for length in image.size)
        canvas.paste(image, (next(margins), next(margins)))
        return canvas
