"""Boxes and masks drawn on images."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from refcore import masks
from refcore.images.decoding import read_image
from refcore.pixel_box import Box

# Okabe and Ito's colours, which colour-blind readers can distinguish.
COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#CC79A7", "#D55E00")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")  # that can be written
_TILE_SIZE, _GAP = 360, 6  # pixels
_MASK_ALPHA = 110  # of 255
_MAX_LINE_FRACTION = 0.08  # of a box's shorter side
_MAX_HIDDEN = 0.25  # of a box, by a label
_GOLDEN_ANGLE = 137.508  # degrees


class BoxOverlay(NamedTuple):
    box: Box
    label: str = ""
    colour: str = COLOURS[0]
    mask: masks.Rle | None = None
    is_label_optional: bool = False  # omitted where it would hide a box, or not touch its own


def get_track_colour(track_id: int) -> str:
    """`COLOURS` from id 1, and then light hues that are a golden angle apart."""
    if track_id <= len(COLOURS):
        return COLOURS[track_id - 1]
    return f"hsv({track_id * _GOLDEN_ANGLE % 360:.0f},60%,100%)"


def draw_overlays(
    image: Image.Image, overlays: Iterable[BoxOverlay], max_side: int | None = None
) -> Image.Image:
    """A copy with `overlays` drawn on it, downscaled to at most `max_side` pixels a side."""
    canvas, overlays = image.copy(), list(overlays)
    for overlay in overlays:
        if overlay.mask:
            offset, bitmap = masks.decode_cropped(overlay.mask)
            canvas.paste(overlay.colour, offset, Image.fromarray(bitmap * np.uint8(_MASK_ALPHA)))
    if max_side:
        canvas.thumbnail((max_side, max_side))
    scale, unit = canvas.width / image.width, max(1.0, max(canvas.size) / 320)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(max(12, 8 * unit))
    boxes = [Box(*(value * scale for value in overlay.box)) for overlay in overlays]
    for box, overlay in zip(boxes, overlays, strict=True):
        line_width = min(
            round(1.6 * unit), math.ceil(_MAX_LINE_FRACTION * min(box.to_xywh()[2:])) or 1
        )
        draw.rectangle(box, outline=overlay.colour, width=line_width)
    label_boxes: list[Box] = []
    for box, overlay in zip(boxes, overlays, strict=True):
        if not (text := " ".join(overlay.label.split())):
            continue
        text = text if len(text) <= 60 else f"{text[:40]}...{text[-17:]}"
        _, _, width, height = draw.textbbox((0, 0), f" {text} ", font)
        label_box = _position_label(box, width, height + unit, canvas.width, label_boxes)
        if overlay.is_label_optional and (
            label_box.y1 > box.y2
            or any(label_box.intersection(other) > _MAX_HIDDEN * other.area for other in boxes)
        ):
            continue
        label_boxes.append(label_box)
        draw.rectangle(label_box, fill=overlay.colour)
        draw.text(label_box[:2], f" {text} ", "black", font)
    return canvas


def _position_label(
    box: Box, width: float, height: float, canvas_width: int, label_boxes: Sequence[Box]
) -> Box:
    """Above `box`, or else as far below that as clears `label_boxes`."""
    x, y = max(0, min(box.x1, canvas_width - width)), max(0, box.y1 - height)
    while any(Box(x, y, x + width, y + height).iou(other) > 0.01 for other in label_boxes):
        y += height
    return Box(x, y, x + width, y + height)


def make_contact_sheet(images: Sequence[tuple[str, Sequence[BoxOverlay]]]) -> Image.Image:
    """A grid of thumbnails, each with its overlays and file name."""
    column_count, font = math.ceil(math.sqrt(len(images))), ImageFont.load_default(13)
    width, height = _TILE_SIZE + _GAP, _TILE_SIZE + 4 * _GAP
    sheet = Image.new(
        "RGB", (column_count * width, math.ceil(len(images) / column_count) * height), "white"
    )
    for index, (path, overlays) in enumerate(images):
        tile, x, y = (
            draw_overlays(read_image(path), overlays, _TILE_SIZE),
            index % column_count * width,
            index // column_count * height,
        )
        sheet.paste(tile, (x, y + _TILE_SIZE - tile.height))
        ImageDraw.Draw(sheet).text(
            (x, y + _TILE_SIZE + 2), ascii(Path(path).name[-48:])[1:-1], "black", font
        )
    return sheet
