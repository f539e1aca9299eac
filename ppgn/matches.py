"""The matches on one image, and their conversion to other tools' formats."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ppgn.preview import Preview
from ppgn.results import Match
from refcore import masks
from refcore.errors import InputError
from refcore.images.decoding import ImageInput, read_image
from refcore.images.drawing import COLOURS, BoxOverlay, draw_overlays, get_track_colour
from refcore.images.redaction import redact_regions

if TYPE_CHECKING:
    import supervision


class Matches(list[Match]):
    """Conversions skip the matches that are not `found`, and number classes by `phrases`."""

    def __init__(
        self,
        matches: Iterable[Match] = (),
        phrases: Sequence[str] | None = None,
        preview: Preview | None = None,
    ) -> None:
        super().__init__(matches)
        self.phrases = list(dict.fromkeys(phrases or (match.phrase for match in self)))
        self.preview = preview
        # `locate_all` sets these, so that `blur` redacts the same regions as `--blur`.
        self.singular_phrases: set[str] = set()  # whose listed matches are not blurred
        self.redaction_matches: list[Match] = []  # blurred, though not listed
        self.search_tiles: Callable[[ImageInput], list[Match]] | None = None  # of a large image

    @overload
    def __getitem__(self, index: SupportsIndex) -> Match: ...

    @overload
    def __getitem__(self, index: slice) -> "Matches": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "Match | Matches":
        """A slice keeps the class numbers, and its `blur` redacts only its own matches."""
        if isinstance(index, slice):
            return Matches(super().__getitem__(index), self.phrases, self.preview)
        return super().__getitem__(index)

    @property
    def found(self) -> "Matches":
        return Matches((match for match in self if match.found), self.phrases, self.preview)

    @property
    def xyxy(self) -> NDArray[np.float32]:
        """[N,4] the boxes of `found`."""
        return np.array([match.box for match in self.found], np.float32).reshape(-1, 4)

    @property
    def scores(self) -> NDArray[np.float32]:
        """[N] the scores of `found`."""
        return np.array([match.score for match in self.found], np.float32)

    def to_coco(
        self, image_id: Any, category_ids: Mapping[str, int] | None = None
    ) -> list[dict[str, Any]]:
        """COCO results. Categories count from 1 unless `category_ids` maps the phrases to ids."""
        ids = category_ids or {phrase: index for index, phrase in enumerate(self.phrases, 1)}
        return [
            {
                "image_id": image_id,
                "category_id": ids[match.phrase],
                "bbox": match.box.to_xywh(),
                "score": match.score,
            }
            | ({"segmentation": match.rle} if match.rle else {})
            for match in self.found
        ]

    def to_yolo(self, size: tuple[int, int], class_ids: Mapping[str, int] | None = None) -> str:
        """A YOLO label file, for an image of `size` (width, height). A mask is a polygon."""
        ids = class_ids or {phrase: index for index, phrase in enumerate(self.phrases)}
        lines = []
        for match in self.found:
            x, y, width, height = match.box.to_xywh()
            values = np.array([x + width / 2, y + height / 2, width, height]) / (size * 2)
            if match.rle:
                values = (masks.trace_polygon(match.rle) / size).ravel()
            lines.append(f"{ids[match.phrase]} {' '.join(f'{value:.6f}' for value in values)}\n")
        return "".join(lines)

    def to_pipeline(self) -> list[dict[str, Any]]:
        """The output format of transformers' zero-shot-object-detection pipeline."""
        return [
            {
                "score": match.score,
                "label": match.phrase,
                "box": dict(
                    zip(("xmin", "ymin", "xmax", "ymax"), map(int, match.box), strict=True)
                ),
            }
            for match in sorted(self.found, key=lambda match: -match.score)
        ]

    def to_supervision(self) -> "supervision.Detections":
        import supervision

        found = self.found
        bitmaps = [masks.decode(match.rle) for match in found if match.rle]
        track_ids = [match.track_id for match in found]
        return supervision.Detections(
            xyxy=self.xyxy,
            mask=np.stack(bitmaps) if bitmaps else None,
            confidence=self.scores,
            tracker_id=None if None in track_ids else np.array(track_ids, dtype=int),
            class_id=np.array([self.phrases.index(match.phrase) for match in found], dtype=int),
            data={"class_name": np.array([match.phrase for match in found], dtype=str)},
        )

    def crops(self, image: ImageInput) -> list[Image.Image]:
        source = read_image(image)
        return [source.crop(match.box.snap_to_pixels(*source.size)) for match in self.found]

    def cutouts(self, image: ImageInput) -> list[Image.Image]:
        """RGBA crops that are transparent black outside the mask."""
        source, cutouts = np.asarray(read_image(image)), []
        for match in self.found:
            if not match.rle:
                raise InputError("cutouts need masks; pass masks=True")
            (left, top), bitmap = masks.decode_cropped(match.rle)
            rgb = source[top:, left:][: bitmap.shape[0], : bitmap.shape[1]]
            rgba = np.pad(rgb, ((0, 0), (0, 0), (0, 1)), constant_values=255)
            cutouts.append(Image.fromarray(rgba * bitmap[..., None]))
        return cutouts

    def blur(self, image: ImageInput) -> Image.Image:
        """A copy without metadata, in which each mask, or else each box, is blurred."""
        matches = [
            *(match for match in self.found if match.phrase not in self.singular_phrases),
            *self.redaction_matches,
            *(self.search_tiles(image) if self.search_tiles else ()),
        ]
        return redact_regions(read_image(image), [(match.box, match.rle) for match in matches])

    def draw(self, image: ImageInput) -> Image.Image:
        return draw_overlays(read_image(image), self.to_overlays())

    def to_overlays(self) -> list[BoxOverlay]:
        """Each track has its own colour. Without tracks, each phrase has."""
        overlays, labelled_phrases = [], set()
        for match in self.found:
            label = f"{match.phrase} {match.score:.2f}"
            colour = COLOURS[self.phrases.index(match.phrase) % len(COLOURS)]
            if match.track_id:
                label, colour = f"#{match.track_id} {label}", get_track_colour(match.track_id)
            is_label_optional = match.phrase in labelled_phrases and not match.track_id
            overlays.append(BoxOverlay(match.box, label, colour, match.rle, is_label_optional))
            labelled_phrases.add(match.phrase)
        return overlays

    def _repr_png_(self) -> bytes | None:
        return self.preview.render(self.to_overlays()) if self.preview else None
