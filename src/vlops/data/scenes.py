"""Generated scenes of coloured shapes, written as the ordinary files that a user would bring."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 128
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 80, 220),
    "yellow": (235, 205, 30),
    "purple": (150, 60, 190),
    "black": (25, 25, 25),
}
SHAPES = ("circle", "square", "triangle", "cross")
PLACES = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}


@dataclass(frozen=True)
class Thing:
    colour: str
    shape: str
    place: str
    # Left, top, right and bottom, in pixels.
    box: tuple[int, int, int, int]


def random_scene(rng: random.Random) -> list[Thing]:
    """One to three things, no two of which share a colour, a shape or a place."""
    count = rng.choice((1, 2, 2, 3, 3))
    traits = (rng.sample(list(options), count) for options in (COLOURS, SHAPES, PLACES))
    things = []
    for colour, shape, place in zip(*traits, strict=True):
        side = rng.randint(36, 52)
        left, top = (SIZE // 2 * half + rng.randint(2, 62 - side) for half in PLACES[place])
        things.append(Thing(colour, shape, place, (left, top, left + side, top + side)))
    return sorted(things, key=lambda thing: list(PLACES).index(thing.place))


def draw_scene(things: list[Thing], rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), tuple(rng.randint(205, 250) for _ in range(3)))
    for thing in things:
        fill = tuple(channel + rng.randint(-15, 15) for channel in COLOURS[thing.colour])
        _draw_shape(ImageDraw.Draw(image), thing, fill)
    return image


def caption(things: list[Thing]) -> str:
    return " and ".join(f"a {t.colour} {t.shape} at the {t.place}" for t in things)


def questions(things: list[Thing]) -> Iterator[tuple[str, str]]:
    yield "How many shapes are there?", str(len(things))
    for thing in things:
        yield f"What colour is the {thing.shape}?", thing.colour
        yield f"What shape is the {thing.colour} one?", thing.shape


def write_scenes(folder: Path, count: int, seed: int = 0) -> Path:
    """Write pictures to `images/` and their labels to `labels.jsonl`, and return the latter."""
    rng = random.Random(seed)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    records = []
    for number in range(count):
        things, image = random_scene(rng), f"images/{seed}-{number:05}.png"
        draw_scene(things, rng).save(folder / image)
        records.append({"image": image, "caption": caption(things)})
        records += [{"image": image, "question": q, "answer": a} for q, a in questions(things)]
    labels = folder / "labels.jsonl"
    labels.write_text("".join(json.dumps(record) + "\n" for record in records))
    return labels


def _draw_shape(canvas: ImageDraw.ImageDraw, thing: Thing, fill: tuple[int, ...]) -> None:
    left, top = thing.box[:2]
    right, bottom = thing.box[2] - 1, thing.box[3] - 1  # Pillow paints its end points too.
    third = (right - left) // 3
    match thing.shape:
        case "circle":
            canvas.ellipse((left, top, right, bottom), fill)
        case "square":
            canvas.rectangle((left, top, right, bottom), fill)
        case "triangle":
            canvas.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], fill)
        case "cross":
            canvas.rectangle((left + third, top, right - third, bottom), fill)
            canvas.rectangle((left, top + third, right, bottom - third), fill)
