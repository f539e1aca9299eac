"""One phrase about one encoded image."""

from typing import Any, NamedTuple

from ppgn.modeling.parts import ParsedPhrase
from refcore.data.rows import parse_box
from refcore.errors import InputError
from refcore.images.tiles import Windows
from refcore.pipeline.scene import Scene
from refcore.pixel_box import Box


class Query(NamedTuple):
    scene: Scene
    phrase: str  # normalized
    raw_text: str = ""  # as the user wrote it
    boxes: list[Box] | None = None  # to rank
    scores: list[float] | None = None  # stage 1's, for those boxes
    # The predictor sets the rest.
    parsed: ParsedPhrase = ParsedPhrase("")
    windows: Windows = ()  # of the tiles in `scene`
    untiled_scene: Scene | None = None


def make_rank_query(query: Query, boxes: list[Any], scores: list[Any] | None) -> Query:
    if not boxes:
        raise InputError("there are no boxes to rank")
    parsed = [parse_box(box, allow_empty=True) for box in boxes]
    if min(query.scene.size) > 2 and all(max(box) <= 1 for box in parsed):
        raise InputError("the boxes are all within one pixel; are they scaled to 0..1? Give pixels")
    is_valid = scores and all(isinstance(s, int | float) and 0 <= s <= 1 for s in scores)
    return query._replace(boxes=parsed, scores=scores if is_valid else None)
