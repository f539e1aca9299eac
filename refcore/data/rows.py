"""`Row`, the output type of every reader, and the validation of its fields."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from refcore import limits
from refcore.data.text import normalize_phrase
from refcore.errors import BoxError, InputError
from refcore.pixel_box import Box

RESULT_FORMAT = 1  # schema version of the proposal and result rows
FORMAT_FIELD = "ppgn_format"
ANY_CLASS = ""  # in `unknown_classes`: a dropped row whose class could not be parsed


@dataclass(slots=True)
class Row:
    """An image and a phrase. An invalid row stays in the sequence, with `error` set."""

    fields: dict[str, Any]  # the input fields, which are copied to results
    location: str  # the file and line, for messages
    image: Any = None  # a Path, or any image object from the Python API
    phrase: str = ""  # normalized
    boxes: list[Box] | None = None  # None: unlabelled. Empty: the object is absent.
    error: str | None = None
    members: list[Box] | None = None  # the instance boxes, if `boxes` is one group box
    annotated_size: tuple[float, float] | None = None  # the image size in the annotation file
    label_error: str | None = None  # invalidates the label only; inference can still run
    is_single_instance: bool = False  # the source file has one line per instance
    masks: list[Any] | None = None  # COCO's segmentation of each member, or else of each box
    dataset: str | None = None  # of a class row; in it, an image without the row is a negative
    crowd_boxes: Sequence[Box] = ()  # COCO's `iscrowd`: a detection inside one is ignored
    difficult_boxes: Sequence[Box] = ()  # VOC's `difficult`: a detection of one is ignored
    unknown_classes: frozenset[str] = frozenset()  # of the image's dropped rows
    is_box_error: bool = False  # whether `error` is about a box

    def is_ignored_detection(self, box: Box) -> bool:
        """Whether COCO's and VOC's protocols exclude the detection `box` from scoring."""
        return any(box.iou(other) >= 0.5 for other in self.difficult_boxes) or any(
            box.intersection(crowd) >= box.area / 2 for crowd in self.crowd_boxes
        )

    def format_error(self, cause: object) -> str:
        return f"{self.location}: {cause}" if self.location else str(cause)

    @property
    def model_labelled(self) -> bool:
        """Whether ppgn predicted the label and no annotator has corrected or accepted it."""
        return str(self.fields.get("model_labelled")).casefold() == "true"

    @property
    def ignored_boxes(self) -> list[Box]:
        return [*self.crowd_boxes, *self.difficult_boxes]

    @property
    def is_class(self) -> bool:
        """Whether `boxes` holds every instance of a class."""
        return bool(self.dataset) or self.fields.get("all") is True


def make_row(fields: object, location: str, base_directory: Path) -> Row:
    """Validate `fields`. Failures are stored in `Row.error`, not raised."""
    if not isinstance(fields, Mapping):
        return Row(
            {}, location, error=f"{location}: a row must be an object with an image and a phrase"
        )
    row = Row(dict(fields), location)
    try:
        row.image = resolve_image(fields, base_directory)
        if fields.get("phrase") is None:
            raise InputError("the row has no phrase")
        row.phrase = normalize_phrase(fields["phrase"])
        if fields.get("boxes") is not None:
            row.boxes = [parse_box(box) for box in parse_list(fields["boxes"], "boxes")]
            if row.boxes and fields.get("box") is not None:
                row.boxes, row.members = [parse_box(fields["box"])], row.boxes
        elif "box" in fields:
            row.boxes = [] if fields["box"] is None else [parse_box(fields["box"])]
        for name in ("crowd_boxes", "difficult_boxes"):
            if values := fields.get(name):
                setattr(row, name, [parse_box(box) for box in parse_list(values, name)])
        masks = fields.get("masks", [fields.get("mask")])
        if row.boxes and isinstance(masks, list) and len(masks) == len(row.members or row.boxes):
            row.masks = masks if all(isinstance(mask, Mapping | list) for mask in masks) else None
    except InputError as error:
        row.error, row.is_box_error = f"{location}: {error}", isinstance(error, BoxError)
    return row


def mark_unknown_classes(kept_rows: Iterable[Row], dropped_rows: Iterable[Row]) -> None:
    """A dropped row is no evidence that its class is absent from its image."""
    classes_by_image: dict[Path, set[str]] = {}
    for row in dropped_rows:
        if isinstance(row.image, Path):
            classes_by_image.setdefault(row.image, set()).update({row.phrase}, row.unknown_classes)
    for row in kept_rows if classes_by_image else ():
        row.unknown_classes |= classes_by_image.get(row.image, set())


def parse_box(value: Any, allow_empty: bool = False) -> Box:
    values = value.tolist() if hasattr(value, "tolist") else value
    if not (
        isinstance(values, list | tuple) and len(values) == 4 and all(map(_is_coordinate, values))
    ):
        raise BoxError(f"a box must be four numbers [x1, y1, x2, y2], not {str(value)[:80]}")
    box = Box(*map(float, values))
    min_side = min(box.x2 - box.x1, box.y2 - box.y1)
    if min_side < 0 or (min_side == 0 and not allow_empty):
        raise BoxError(
            f"the box {list(values)} has x2 <= x1 or y2 <= y1; is it x, y, width, height?"
        )
    return box


def parse_list(value: Any, name: str) -> list[Any]:
    values = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(values, list | tuple):
        raise BoxError(f"{name} must be a list, not {str(value)[:80]}")
    if len(values) > limits.BOXES_PER_ROW:
        raise BoxError(f"{len(values):,} {name} in one row; the limit is {limits.BOXES_PER_ROW:,}")
    return list(values)


def get_box(item: Any) -> Any:
    """Accepts a bare box (third-party results) or ppgn's {"box", "score"}."""
    return item.get("box") if isinstance(item, Mapping) else item


def find_label_problem(row: Row, width: float, height: float) -> str | None:
    """An error message if the row's label is invalid for a `width` × `height` image."""
    if row.annotated_size and row.boxes:
        # In some files, the width and height columns are those of the box.
        sizes = [(width, height), *(box.to_xywh()[2:] for box in row.boxes)]
        if all(math.dist(row.annotated_size, size) > 2 for size in sizes):
            stated_size = "{:g}×{:g}".format(*row.annotated_size)
            name = getattr(row.image, "name", "it")
            return f"the file says {stated_size}, but {name} is {width}×{height}; were the boxes drawn on a resized or rotated copy?"
    problems = (find_box_problem(box, width, height) for box in row.boxes or ())
    return row.label_error or next(filter(None, problems), None)


def describe_missing_box(row: Row) -> str:
    """Lists the unrecognized fields, since one of them may hold the box."""
    unknown_fields = [
        str(name) for name in row.fields if name not in ("image", "phrase", FORMAT_FIELD)
    ]
    hint = f" (ppgn reads no box from {', '.join(unknown_fields[:12])})" if unknown_fields else ""
    return f"the row has no box{hint}; set `box`, to null if the object is absent"


def find_box_problem(box: Box, width: float, height: float) -> str | None:
    """An error message if `box` is invalid for a `width` × `height` image."""
    if max(box) <= 1 and min(width, height) > 2:
        return f"the box {list(box)} is within one pixel; is it scaled to 0..1? Give pixels"
    tolerance_x, tolerance_y = 2 + 0.02 * width, 2 + 0.02 * height
    if (
        box.x1 < -tolerance_x
        or box.y1 < -tolerance_y
        or box.x2 > width + tolerance_x
        or box.y2 > height + tolerance_y
    ):
        return f"the box {list(box)} lies outside the {width}×{height} image; is it scaled, or for another size?"
    return None


def _is_coordinate(value: Any) -> bool:
    """Not pydantic, which would add 90 ms to `ppgn --help` to save 1 µs per row."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and abs(value) < 1e9  # false for NaN


def resolve_image(fields: Mapping[str, Any], base_directory: Path) -> Any:
    version, value = fields.get(FORMAT_FIELD, RESULT_FORMAT), fields.get("image")
    if str(version) != str(RESULT_FORMAT):
        raise InputError(f"the row has format {version}; upgrade ppgn to read it")
    if value is None or (isinstance(value, str) and not value.strip()):
        raise InputError("the row has no image")
    if isinstance(value, str):
        return base_directory / value.strip().replace("\\", "/")
    if isinstance(value, os.PathLike):
        return base_directory / value
    if isinstance(value, Real | list | dict):
        raise InputError(f"the image must be a path, not {str(value)[:80]}")
    return value
