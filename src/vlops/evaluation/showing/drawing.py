"""Results as pictures: regions, attention and generated pictures, with their words."""

import base64
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pycocotools import mask as rle

from vlops.core.errors import UsageError, unknown
from vlops.core.images import decode_image
from vlops.tasks import TASKS
from vlops.tasks.base import Result

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Box = tuple[float, float, float, float]

DETECTING = ("detection", "open_detection")
POINTING = ("grounding", "referring", "segmentation", *DETECTING)
DRAWN = (*POINTING, "explanation", "text_to_image")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
CONFIDENT = 0.5
# A picture is scaled until its longer side is within these, and its words are sized to match.
SIDES = (512, 1600)
NARROWEST = 192
MOST_LINES = 8
# Pillow's own font has little beyond ASCII.
FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")
COLOURS = ("#ffb000", "#35d0ff", "#ff7ad9", "#7dea5a", "#ff7f5c", "#b9a0ff", "#f5f25a", "#4fe8c2")
HEAT = (255, 196, 0)


def check_drawable(task: str) -> None:
    if task not in TASKS:
        raise unknown("task", task, DRAWN)
    if task not in DRAWN:
        raise UsageError(f"A result of {task} has nothing to draw. These have: {', '.join(DRAWN)}.")


def draw_result(
    task: str, result: Result, images: Sequence[bytes], texts: Sequence[str]
) -> Image.Image:
    """A request's result, as one picture."""
    check_drawable(task)
    # The pictures of a grid are kept small, as there may be hundreds.
    sides = SIDES if len(texts) <= 4 else (SIDES[0], SIDES[0])
    if task == "text_to_image":
        pictures = made_pictures(result)
        panels = [_captioned(fitted(p, sides), [t]) for p, t in zip(pictures, texts, strict=True)]
        return _sheet(panels) if len(pictures) > 1 else pictures[0]
    photo = decode_image(images[0])
    if task == "explanation":
        panels = [
            _captioned(draw_attention(photo, one["attention"], sides), [question, reasoned(one)])
            for question, one in zip(texts or [""], result["answers"], strict=True)
        ]
        return _sheet(panels)
    regions = shown_regions(task, result, texts)
    picture = draw_regions(photo, regions)
    nothing = f"Nothing was found with a confidence of {CONFIDENT:.0%} or more."
    return picture if regions else _captioned(picture, [nothing])


def made_pictures(result: Result) -> list[Image.Image]:
    return [decode_image(base64.b64decode(one["png"])) for one in result["pictures"]]


def reasoned(answer: Result) -> str:
    return " because ".join(filter(None, (answer["answer"], answer.get("explanation"))))


def worded_regions(result: Result, texts: Sequence[str]) -> list[Result]:
    """An older bundle gives no words, and a region for each text."""
    return [r if "words" in r else r | {"words": texts[n]} for n, r in enumerate(result["regions"])]


def shown_regions(task: str, result: Result, texts: Sequence[str]) -> list[Result]:
    least = CONFIDENT if task in DETECTING else 0
    return [r for r in worded_regions(result, texts) if r["box"] and r["confidence"] >= least]


def region_name(region: Result) -> str:
    attributes = ", ".join(region.get("attributes", ()))
    return region["words"] + (f" ({attributes})" if attributes else "")


def fitted(photo: Image.Image, sides: tuple[int, int] = SIDES) -> Image.Image:
    scale = min(max(max(photo.size), sides[0]), sides[1]) / max(photo.size)
    size = max(1, round(photo.width * scale)), max(1, round(photo.height * scale))
    return photo.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def draw_regions(
    photo: Image.Image,
    regions: Sequence[Result],
    sides: tuple[int, int] = SIDES,
    known_words: Sequence[str] = (),
) -> Image.Image:
    """Regions with the same words share a colour, as do pictures with the same `known_words`."""
    picture = fitted(photo, sides)
    words = list(dict.fromkeys([*known_words, *(region["words"] for region in regions)]))
    colours = [COLOURS[words.index(region["words"]) % len(COLOURS)] for region in regions]
    for region, colour in zip(regions, colours, strict=True):
        if region.get("mask"):
            veil = Image.fromarray(rle.decode(region["mask"]) * np.uint8(140))
            picture.paste(colour, mask=veil.resize(picture.size, Image.Resampling.BOX))
    scale = np.tile(np.divide(picture.size, photo.size), 2)
    boxes: list[Box] = [tuple((region["box"] * scale).tolist()) for region in regions]
    page = _padded(picture, max(picture.width, NARROWEST), max(picture.height, NARROWEST))
    pen, size = ImageDraw.Draw(page), _type_size(page)
    for box, colour in zip(boxes, colours, strict=True):
        pen.rectangle(box, outline="black", width=size // 6 + 1)
        pen.rectangle(box, outline=colour, width=size // 6)
    taken: list[Box] = []
    for region, box, colour in zip(regions, boxes, colours, strict=True):
        confidence = f" {region['confidence']:.0%}" if "confidence" in region else ""
        lines = _wrap(region_name(region) + confidence, size, page.width - size, 2)
        extent = (
            max(map(_font(size).getlength, lines), default=0) + size / 2,
            len(lines) * _pitch(size),
        )
        taken.append(place := _free_place(box, extent, page.size, taken))
        pen.rectangle(place, colour)
        _write(pen, lines, place[0] + size / 4, place[1], size)
    return page


def draw_attention(
    photo: Image.Image, attention: Sequence[object], sides: tuple[int, int] = SIDES
) -> Image.Image:
    """The photo, darker where it was not looked at and yellow where it was looked at most."""
    picture, weights = fitted(photo, sides), np.array(attention, np.float32)
    cells = weights.reshape(math.isqrt(weights.size), -1) / weights.max()
    # The model sees the whole photo squashed to a square, so its grid stretches over all of it.
    smooth = Image.fromarray(cells).resize(picture.size, Image.Resampling.BICUBIC)
    heat = np.asarray(smooth).clip(0, 1)[..., None]
    lit = np.asarray(picture) * (0.35 + 0.65 * heat)
    return Image.fromarray((lit + 0.45 * heat * (HEAT - lit)).astype(np.uint8))


def _free_place(
    box: Box, extent: tuple[float, float], page: tuple[int, int], taken: Sequence[Box]
) -> Box:
    """On top of a box, or else the nearest place below that, where no other label is."""
    width, height = extent
    left = max(0, min(box[0], page[0] - width))
    tops = [box[1] + step * height for step in (-1, 0, 1, 2, 3, -2, -3, -4)]
    places = [(left, top, left + width, top + height) for top in tops]
    inside = [place for place in places if place[1] >= 0 and place[3] <= page[1]]
    free = (place for place in inside if not any(_overlap(place, other) for other in taken))
    return next(free, inside[0] if inside else (left, 0, left + width, height))


def _overlap(one: Box, other: Box) -> bool:
    return all(min(one[n + 2], other[n + 2]) - max(one[n], other[n]) > 1 for n in (0, 1))


def _captioned(picture: Image.Image, paragraphs: Sequence[str]) -> Image.Image:
    size, width = _type_size(picture), max(picture.width, 2 * NARROWEST)
    lines = [line for text in paragraphs for line in _wrap(text, size, width - size, MOST_LINES)]
    page = _padded(picture, width, picture.height + len(lines) * _pitch(size) + size)
    _write(ImageDraw.Draw(page), lines, size / 2, picture.height + size / 2, size)
    return page


def _sheet(panels: Sequence[Image.Image]) -> Image.Image:
    """Several pictures in a grid."""
    gap, columns = 8, math.ceil(math.sqrt(len(panels)))
    width, height = (max(panel.size[n] for panel in panels) + gap for n in (0, 1))
    size = columns * width - gap, math.ceil(len(panels) / columns) * height - gap
    sheet = Image.new("RGB", size, "white")
    for number, panel in enumerate(panels):
        sheet.paste(panel, (number % columns * width, number // columns * height))
    return sheet


def _padded(picture: Image.Image, width: int, height: int) -> Image.Image:
    page = Image.new("RGB", (width, height), "white")
    page.paste(picture)
    return page


def _wrap(text: str, size: int, width: int, most: int) -> list[str]:
    """Lines that fit a width, broken at spaces where there are any."""
    rest = " ".join(text.split())
    lines: list[str] = []
    while rest and len(lines) < most:
        ends = accumulate(map(_font(size).getlength, rest[:width]))
        end = sum(1 for right in ends if right <= width) or 1
        if end < len(rest) and " " in rest[: end + 1]:
            end = rest.rindex(" ", 0, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines[:-1], lines[-1][:-3] + "..."] if rest else lines


def _write(pen: ImageDraw.ImageDraw, lines: Sequence[str], x: float, y: float, size: int) -> None:
    for number, line in enumerate(lines):
        pen.text((x, y + (number + 0.5) * _pitch(size)), line, "black", _font(size), "lm")


def _type_size(picture: Image.Image) -> int:
    return max(16, max(picture.size) // 45)


def _pitch(size: int) -> int:
    return size * 4 // 3


@cache
def _font(size: int) -> Font:
    for name in FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
