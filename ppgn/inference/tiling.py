"""The high-resolution pass: the detector on the image at a larger size, and on its tiles."""

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppgn.detectors.base import disable_patches
from refcore.backbones.features import ImageFeatures
from refcore.images import tiles
from refcore.images.decoding import ImageSource
from refcore.images.tiles import WHOLE_IMAGE, Window, Windows
from refcore.pipeline.image_pipeline import ImagePipeline, View
from refcore.pipeline.scene import Scene
from refcore.runtime.devices import inference_context, upload

_EDGE_MARGIN = 0.012  # of a tile: a box this near an inner edge shows only part of its object


class EncodedTile(NamedTuple):
    features: ImageFeatures
    window: Tensor  # [4] in 0..1 of the input


class TilePatches(NamedTuple):
    boxes: Tensor  # [1,L,4] in the whole image
    embeddings: Tensor  # [1,L,E+1]


@dataclass(frozen=True)
class Tiler:
    pipeline: ImagePipeline
    size: int  # pixels along a tile's side

    def add_tiles(self, scenes: Sequence[Scene], windows: Sequence[Windows]) -> list[Scene]:
        """Each scene with the patches of its `windows`. A scene caches each tile's patches."""
        missing: dict[Scene, dict[Window, None]] = {}
        for scene, own in zip(scenes, windows, strict=True):
            for window in (window for window in own if window not in scene.cache):
                missing.setdefault(scene, {})[window] = None
        for scene, encoded in self.encode_tiles(missing).items():
            with inference_context(self.pipeline.device):
                scene.cache.update({key: _extract_patches(tile) for key, tile in encoded.items()})
        return list(map(functools.cache(self._attach_patches), scenes, windows))

    def _attach_patches(self, scene: Scene, windows: Windows) -> Scene:
        """Only the latest combination is cached, since each holds a copy of its patches."""
        available = [window for window in windows if window in scene.cache]
        cached_windows, tiled = scene.cache.get(Tiler, (None, None))
        if available and available != cached_windows:
            with inference_context(self.pipeline.device):
                parts = zip(*map(scene.cache.__getitem__, available), strict=True)
                boxes, embeddings = (torch.cat(part, 1) for part in parts)
            features = scene.features._replace(tile_boxes=boxes, tile_embeddings=embeddings)
            tiled = replace(scene, features=features, cache={})
            scene.cache[Tiler] = available, tiled
        return tiled if available else scene

    def encode_tiles(
        self, windows: Mapping[Scene, Collection[Window]]
    ) -> dict[Scene, dict[Window, EncodedTile]]:
        """Batched across the scenes. A scene whose file has changed gets none."""
        encoded: dict[Scene, dict[Window, EncodedTile]] = {scene: {} for scene in windows}

        def store_tile(scene: Scene, window: Window, features: ImageFeatures) -> None:
            with inference_context(self.pipeline.device):
                corners = upload(window, self.pipeline.device).float()
            encoded[scene][window] = EncodedTile(features, corners)

        views = itertools.chain.from_iterable(itertools.starmap(self._crop_views, windows.items()))
        for batch in itertools.batched(views, self.pipeline.limits.image_count):
            features = self.pipeline.encode_views([view for _, _, view in batch])
            for (scene, window, _), tile_features in zip(batch, features, strict=True):
                store_tile(scene, window, tile_features)
        whole = [scene for scene, own in windows.items() if WHOLE_IMAGE in own]
        resized = self.pipeline.resize_scenes(whole, [self.size] * len(whole))
        for scene, view in zip(whole, resized, strict=True):
            if view.input_size == self.size:
                store_tile(scene, WHOLE_IMAGE, view.features)
        return encoded

    def _crop_views(
        self, scene: Scene, windows: Collection[Window]
    ) -> Iterable[tuple[Scene, Window, View]]:
        images: dict[tuple[int, int], Any] = {}

        def crop(window: Window, source: ImageSource | None) -> Tensor | None:
            side = min(tiles.get_required_size(*scene.transform.padded_size, self.size, window))
            if (key := (id(source), side)) not in images:
                image = source and source.read(side)
                images[key] = image and scene.transform.pad(image)
            return images[key] and tiles.crop_tile(images[key], window, self.size).pixels

        for window in windows:
            if window != WHOLE_IMAGE and (pixels := crop(window, scene.source)) is not None:
                key, render = (*window, self.size), functools.partial(crop, window)
                yield scene, window, View(pixels, scene.keyframe, key, render)


def _extract_patches(tile: EncodedTile) -> TilePatches:
    boxes, embeddings = tile.features.patch_boxes, tile.features.patch_embeddings
    assert boxes is not None and embeddings is not None
    mapped, is_truncated = map_to_image(boxes, tile.window)
    return TilePatches(mapped, disable_patches(embeddings, is_truncated))


def map_to_image(boxes: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
    """A tile's boxes [...,4] in the image's coordinates, and [...,1] whether an inner edge cuts each."""
    margins = torch.cat([boxes[..., :2], 1 - boxes[..., 2:]], -1)
    is_inner = torch.cat([window[:2], 1 - window[2:]]) > 1e-4
    is_truncated = ((margins < _EDGE_MARGIN) & is_inner).any(-1, keepdim=True)
    return boxes * (window[2:] - window[:2]).repeat(2) + window[:2].repeat(2), is_truncated
