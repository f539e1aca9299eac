"""Decodes and encodes images, in batches that suit the device."""

import functools
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refcore.backbones.base import ImageEncoder, ImageEncoderConfig
from refcore.backbones.features import ImageFeatures
from refcore.errors import InputError
from refcore.images.decoding import (
    DecodedImage,
    ImageSource,
    SnapshotCache,
    decode_image,
    resize_source,
)
from refcore.pipeline.keyframes import DecodedFrame, Keyframe
from refcore.pipeline.scene import Scene
from refcore.runtime.devices import inference_context, run_with_oom_retry, upload
from refcore.runtime.workers import limit_threads
from refcore.tensors import next_power_of_two


class BatchLimits(NamedTuple):
    image_count: int  # in one call of the image encoder
    phrases_per_image: int
    phrase_count: int  # in one call of the heads
    padded: bool  # to a few shapes, so that kernels and CUDA graphs are reused

    @property
    def word_multiple(self) -> int:
        return 8 if self.padded else 1

    def pad[T](self, items: Sequence[T]) -> list[T]:
        """Repeat the first item up to a power of two."""
        count = next_power_of_two(len(items)) if self.padded else len(items)
        return [*items, *[items[0]] * (count - len(items))]


# One image saturates a CPU, and padding would only add work.
CPU_BATCH_LIMITS = BatchLimits(image_count=1, phrases_per_image=32, phrase_count=32, padded=False)
GPU_BATCH_LIMITS = BatchLimits(image_count=64, phrases_per_image=8, phrase_count=512, padded=True)


def get_batch_limits(device: torch.device) -> BatchLimits:
    return CPU_BATCH_LIMITS if device.type == "cpu" else GPU_BATCH_LIMITS


class View(NamedTuple):
    """An input of the encoder: a whole image or a tile."""

    pixels: Tensor  # [3,S,S] uint8
    keyframe: Keyframe | None = None
    key: Hashable = None  # identifies the same view of the keyframe
    render: Callable[[ImageSource | None], Any] | None = None  # gives that view's pixels


class ImagePipeline:
    def __init__(
        self, encoder: ImageEncoder, config: ImageEncoderConfig, device: torch.device
    ) -> None:
        self.config, self.device, self.limits = config, device, get_batch_limits(device)
        self.encoder_name = config.model_dump_json() + ("" if encoder.frozen else str(id(encoder)))
        # Only a CPU gains from encoding fewer patches.
        self._uses_keyframes = bool(encoder.patch_size) and device.type == "cpu"
        self.encode_pixels: Callable[..., ImageFeatures] = encoder

    def create_snapshot_cache(self) -> SnapshotCache:
        return SnapshotCache(self.config.size, self.config.padding)

    def encode(
        self, inputs: Sequence[Any], sizes: Sequence[int] | None = None
    ) -> list[Scene | InputError]:
        """A scene or an error for each image input, decoded image, video frame or scene.

        `sizes` are the input sizes of new scenes, by default the config's.
        """
        return self._encode_all(self._decode, inputs, sizes or [self.config.size] * len(inputs))

    def resize_scenes(self, scenes: Sequence[Scene], sizes: Sequence[int]) -> list[Scene]:
        """The same images at other input sizes. A scene whose file has changed stays as it is."""
        pairs = list(zip(scenes, sizes, strict=True))
        missing = [
            (scene, size)
            for scene, size in dict.fromkeys(pairs)
            if scene.input_size != size and size not in scene.cache
        ]

        def decode(scene: Scene, size: int) -> Any:
            decoded = resize_source(scene.source, scene.transform, size)
            return decoded and (decoded, scene.keyframe)

        if missing:
            resized = self._encode_all(decode, *zip(*missing, strict=True))
            for (scene, size), result in zip(missing, resized, strict=True):
                scene.cache[size] = result
                if result and scene.features.tile_boxes is None:  # a copy, to avoid a cycle
                    result.cache[scene.input_size] = replace(scene, cache={})
        return [scene.cache.get(size) or scene for scene, size in pairs]

    def encode_views(self, views: Sequence[View]) -> list[ImageFeatures]:
        """Views of one size, at most `limits.image_count`."""
        return run_with_oom_retry(self._encode_batch, views)

    def _encode_all(self, decode: Any, inputs: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        """`decode` gives a result, or a decoded image and its keyframe."""
        results: list[Any] = []
        for batch in itertools.batched(zip(inputs, sizes, strict=True), self.limits.image_count):
            decoded = map_on_threads(lambda pair: decode(*pair), batch)
            by_size: dict[int, list[int]] = {}
            for index, (result, (_, size)) in enumerate(zip(decoded, batch, strict=True)):
                if isinstance(result, tuple):
                    by_size.setdefault(size, []).append(index)
            for size, indices in by_size.items():
                views = [_make_view(decoded[i][0], decoded[i][1], size) for i in indices]
                for index, features in zip(indices, self.encode_views(views), strict=True):
                    (_, transform, source), keyframe = decoded[index]
                    decoded[index] = Scene(
                        features, transform, self.encoder_name, size, source, keyframe
                    )
            results += decoded
        return results

    def _encode_batch(self, views: Sequence[View]) -> list[ImageFeatures]:
        pixels, keyframe, key, render = views[0]
        if keyframe and render and self._uses_keyframes and len(views) == 1:
            with inference_context(self.device):
                render_keyframe = functools.partial(render, keyframe.decoded.source)
                return [keyframe.encode(self.encode_pixels, pixels, key, render_keyframe)]
        batch = self._stack_pixels(self.limits.pad([view.pixels for view in views]))
        with inference_context(self.device):
            features = self.encode_pixels(upload(batch, self.device))
            return features.split_images()[: len(views)]

    def _stack_pixels(self, images: list[Tensor]) -> Tensor:
        """[B,3,S,S] in the decoder's layout, and for CUDA in pinned memory."""
        if self.device.type != "cuda":
            return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
        _, *size = images[0].shape
        batch = torch.empty(len(images), *size, 3, dtype=torch.uint8, pin_memory=True)
        pairs = list(zip(batch.numpy(), images, strict=True))
        map_on_threads(
            lambda pair: pair[0].__setitem__(..., pair[1].numpy().transpose(1, 2, 0)), pairs
        )
        return batch.permute(0, 3, 1, 2)

    def _decode(self, image: Any, size: int) -> Any:
        keyframe = None
        match image:
            case Scene() if image.encoder != self.encoder_name:
                return InputError(
                    "the scene was encoded by a model with another image encoder; encode the image again"
                )
            case Scene() | InputError():
                return image
            case DecodedFrame():
                image, keyframe = image.decoded, image.keyframe
        try:
            if not isinstance(image, DecodedImage):
                # An in-memory image is copied at a size that depends on the config alone.
                is_file = ImageSource.from_input(image) is not None
                image = decode_image(
                    image, size if is_file else self.config.size, self.config.padding
                )
            if image.pixels.shape[-1] != size:
                image = resize_source(image.source, image.transform, size)
        except InputError as error:
            return error
        return image, keyframe


def _make_view(decoded: DecodedImage, keyframe: Keyframe | None, size: int) -> View:
    def render(source: ImageSource | None) -> Any:
        resized = resize_source(source, decoded.transform, size)
        return resized and resized.pixels

    return View(decoded.pixels, keyframe, size, render)


@functools.cache
def _get_decoding_pool(process_id: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "ppgn-decode", limit_threads, (1,))


def map_on_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Pillow and NumPy release the GIL while they decode, resize and copy."""
    pool = _get_decoding_pool(os.getpid())
    return list(pool.map(function, items) if len(items) > 1 else map(function, items))
