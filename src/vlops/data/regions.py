"""Boxes and masks: from the frame and size that they were drawn in to the upright picture."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from vlops.core.errors import RefusedError
from vlops.core.images import MAX_PIXELS, TURNS
from vlops.core.records import Region
from vlops.data.fields import Fields
from vlops.data.values import BOOLEANS, is_empty, to_list, to_numbers, to_option, to_text, to_texts

# A box may overhang its picture by this share of a side, through rounding.
OVERHANG = 0.02
# What CVAT writes among a shape's attributes for its own use.
BOOKKEEPING = ("keyframe", "__undefined__")
# By EXIF orientation: whether x and y change places, and then whether each is mirrored.
MOVES = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class ProbablyCorners(RefusedError):
    """A box that fits its picture only if its width and height are read as a corner."""


class ProbablyExtents(RefusedError):
    """A box that is one only if its second corner is read as a width and a height."""


@dataclass(frozen=True)
class Canvas:
    """What a record's regions were drawn on, and the upright picture that they move to."""

    declared: tuple[float, ...]
    orientation: int
    size: tuple[int, int]

    def move(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Where a point goes, or arrays of points."""
        swap, mirror_x, mirror_y = MOVES[self.orientation]
        x, y = x / self.declared[0], y / self.declared[1]
        x, y = (y, x) if swap else (x, y)
        return (1 - x if mirror_x else x) * self.size[0], (1 - y if mirror_y else y) * self.size[1]


def place_regions(
    fields: Fields, size: tuple[int, int], orientation: int, note: Callable[[str], None]
) -> tuple[Region, ...]:
    """A row's regions on a picture of this upright size and EXIF orientation."""
    if not (given := fields["regions"]):
        return ()
    canvas = _canvas(fields, size, orientation, note)
    wording = next(
        (fields[k] for k in ("caption", "question", "text") if to_text(fields.get(k))), ""
    )
    boxes = [raw_box(region, fields) for region in given]
    largest = max(abs(value) for numbers, _ in boxes for value in numbers)
    if 0 < largest <= 1.01 < min(canvas.declared):
        raise RefusedError(
            "every box value is under 1, so they are probably normalised: add --set size=1,1"
        )
    regions = []
    for region, (numbers, has_extent) in zip(given, boxes, strict=True):
        if box := _box(numbers, has_extent, canvas, note):
            label, crowd = to_text(region.get("label")), region.get("crowd")
            regions.append(
                Region(
                    box=box,
                    label=label,
                    spans=_spans(region, str(wording)),
                    mask=_mask(region["mask"], canvas) if region.get("mask") else None,
                    crowd=bool(to_option(crowd, "crowd", BOOLEANS)),
                    attributes=_attributes(region.get("attributes"), note),
                )
            )
    return tuple(regions)


def raw_box(region: Any, fields: Fields) -> tuple[list[float], bool]:
    """A region's four numbers, and whether the last two are a width and a height."""
    if not isinstance(region, dict) or not {"box", "bbox"} & region.keys():
        raise RefusedError("each region needs a `box` (corners) or a `bbox` (x, y, width, height)")
    stated = to_option(fields.get("box_format"), "box_format", {"xywh": True, "xyxy": False})
    numbers = to_numbers(region.get("box", region.get("bbox")), "a box", 4)
    return numbers, "box" not in region if stated is None else stated


def could_be_corners(fields: Fields) -> bool:
    boxes = (raw_box(region, fields)[0] for region in fields["regions"])
    return all(box[0] < box[2] and box[1] < box[3] for box in boxes)


def could_be_extents(fields: Fields, size: tuple[int, int], orientation: int) -> bool:
    """Whether a row's boxes fit as x, y, width and height, and nothing says that they are not."""
    if not fields["regions"]:
        return True
    width, height = _canvas(fields, size, orientation, lambda _: None).declared
    slack = OVERHANG * max(width, height)
    boxes = (raw_box(region, fields)[0] for region in fields["regions"])
    return is_empty(fields.get("box_format")) and all(
        0 <= w <= width + slack - x and 0 <= h <= height + slack - y for x, y, w, h in boxes
    )


def decode_mask(region: Region, size: tuple[int, int]) -> np.ndarray:
    """A region's mask as (height, width) booleans."""
    return rle.decode({"size": [size[1], size[0]], "counts": region.mask or ""}).astype(bool)


def _canvas(
    fields: Fields, size: tuple[int, int], orientation: int, note: Callable[[str], None]
) -> Canvas:
    declared = None if is_empty(fields.get("size")) else to_numbers(fields["size"], "the size", 2)
    if declared and min(declared) <= 0:
        raise RefusedError(f"the declared size {declared} is empty")
    frame = to_option(fields.get("frame"), "the frame", {"upright": "upright", "stored": "stored"})
    if orientation != 1 and not frame:
        if orientation < 5 or not declared or declared[0] == declared[1] or size[0] == size[1]:
            raise RefusedError(
                f"the image has EXIF orientation {orientation}, and nothing says whether its boxes "
                "were drawn before or after turning it: add --set frame=stored or frame=upright"
            )
        frame = "upright" if (declared[0] > declared[1]) == (size[0] > size[1]) else "stored"
    orientation = orientation if frame == "stored" else 1
    width, height = size[::-1] if orientation > 4 else size
    if declared and declared != [width, height]:
        on_its_side = abs(declared[0] / declared[1] * width / height - 1) < OVERHANG
        if on_its_side and abs(width / height - 1) > 2 * OVERHANG:
            raise RefusedError(
                f"boxes were drawn on {declared[0]:g}x{declared[1]:g} pixels, but the image is "
                f"{width}x{height}: it has been turned on its side since"
            )
        note("Boxes and masks were scaled from the declared size to the image's")
    if orientation != 1:
        note("Boxes and masks were turned upright with their image")
    return Canvas(tuple(declared or (width, height)), orientation, size)


def _box(
    numbers: list[float], has_extent: bool, canvas: Canvas, note: Callable[[str], None]
) -> tuple[float, ...] | None:
    left, top, third, fourth = numbers
    right, bottom = (left + third, top + fourth) if has_extent else (third, fourth)
    width, height = canvas.declared
    slack = OVERHANG * max(width, height)
    described = f"the box {numbers} on {width:g}x{height:g} pixels"
    if right < left or bottom < top:
        problem = f"{described} ends before it starts"
        if has_extent:
            raise RefusedError(problem)
        raise ProbablyExtents(f"{problem}: if it is x, y, width, height, add --set box_format=xywh")
    if right == left or bottom == top:
        note("Boxes with no area were dropped")
        return None
    overhang = max(-left, -top, right - width, bottom - height)
    if overhang > slack and has_extent and left < third <= width and top < fourth <= height:
        raise ProbablyCorners(f"{described} is probably corners: add --set box_format=xyxy")
    inside = [max(left, 0), max(top, 0), min(right, width), min(bottom, height)]
    area = max(inside[2] - inside[0], 0) * max(inside[3] - inside[1], 0)
    if not area or (overhang > slack and area < (right - left) * (bottom - top) / 2):
        raise RefusedError(f"{described} lies mostly outside the image: check the declared size")
    if overhang > 1e-6:
        note("Boxes that overhang their image were clipped")
    xs, ys = zip(canvas.move(*inside[:2]), canvas.move(*inside[2:]), strict=True)
    return tuple(round(edge, 2) for edge in (min(xs), min(ys), max(xs), max(ys)))


def _spans(region: Fields, wording: str) -> tuple[tuple[int, int], ...]:
    spans = [to_numbers(span, "a span", 2) for span in to_list(region.get("spans"))]
    text = to_text(wording) or ""
    if not spans and (phrase := to_text(region.get("phrase"))):
        found = [m.span() for m in re.finditer(rf"(?<!\w){re.escape(phrase)}", text, re.IGNORECASE)]
        if len(found) != 1:
            raise RefusedError(f"the phrase {phrase!r} occurs {len(found)} times: give its `spans`")
        return tuple(found)

    def shifted(offset: float) -> int:
        """Offsets count the text as it was written, before it was trimmed and normalised."""
        return min(len(unicodedata.normalize("NFC", wording[: int(offset)].lstrip())), len(text))

    for start, end in spans:
        if not 0 <= start < end <= len(wording) or not wording[int(start) : int(end)].strip():
            raise RefusedError(f"the span [{start:g}, {end:g}] covers no words of {wording!r}")
    return tuple((shifted(start), shifted(end)) for start, end in spans)


def _attributes(given: Any, note: Callable[[str], None]) -> tuple[str, ...]:
    """A list of names, or settings: {"parked": true, "colour": "red"} gives "parked" and "red"."""
    try:
        if isinstance(given, dict):
            given = [_setting(name, value) for name, value in given.items()]
        names = [name for item in to_list(given) for name in to_texts(to_list(item))]
    except RefusedError:
        note("Attributes that are not names were left out")
        return ()
    if not all(map(_is_name, names)):
        note("Attributes that are numbers were left out")
    return tuple(dict.fromkeys(n for n in names if _is_name(n) and n not in BOOKKEEPING))


def _setting(name: str, value: Any) -> Any:
    word = "" if isinstance(value, list) else (to_text(value) or "").lower()
    if _is_name(word) and word in BOOLEANS:
        return name if BOOLEANS[word] else None
    return value


def _is_name(text: str) -> bool:
    return any(map(str.isalpha, text))


def _mask(mask: Any, canvas: Canvas) -> str | None:
    """Polygons, or run lengths in either of COCO's forms, as compressed run lengths."""
    width, height = canvas.size
    if isinstance(mask, list):
        outlines = [to_numbers(np.ravel(polygon).tolist(), "a polygon") for polygon in mask]
        if any(len(outline) % 2 for outline in outlines):
            raise RefusedError("a polygon has an odd number of coordinates")
        # The rasteriser's memory grows with an outline's length, so stray points are drawn in.
        reach = 2 * max(width, height)
        moved = [canvas.move(*np.reshape(o, (-1, 2)).T) for o in outlines if len(o) > 4]
        polygons = [np.column_stack(xy).clip(-reach, reach).ravel().tolist() for xy in moved]
        if not polygons:
            return None
        return rle.merge(rle.frPyObjects(polygons, height, width))["counts"].decode()
    if isinstance(mask, str):
        mask = {"counts": mask, "size": canvas.declared[::-1]}
    rows, columns = map(int, to_numbers(mask["size"], "a mask's size", 2))
    if not 0 < rows * columns <= MAX_PIXELS or rows < 0:
        raise RefusedError(f"a mask cannot have {columns}x{rows} pixels")
    counts = mask["counts"]
    encoded: Any = {"size": [rows, columns], "counts": counts}
    if isinstance(counts, list):
        whole = sum(counts) == rows * columns and min(counts) >= 0
        encoded = rle.frPyObjects(encoded, rows, columns)
    else:
        whole = rle.encode(rle.decode(encoded))["counts"].decode() == counts
    if not whole:
        raise RefusedError("a mask's run lengths do not add up to its size")
    picture = Image.fromarray(rle.decode(encoded))
    if canvas.orientation in TURNS:
        picture = picture.transpose(TURNS[canvas.orientation])
    pixels = np.asfortranarray(picture.resize(canvas.size, Image.Resampling.NEAREST))
    return rle.encode(pixels)["counts"].decode()
