"""Generated scenes of coloured shapes, written as the ordinary files that a user would bring."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from vlops.core.errors import UsageError, unknown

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
GERMAN = dict(
    zip(
        (*COLOURS, *SHAPES, *PLACES),
        "rot,grün,blau,gelb,lila,schwarz,Der Kreis,Das Quadrat,Das Dreieck,Das Kreuz,"
        "oben links,oben rechts,unten links,unten rechts".split(","),
        strict=True,
    )
)

# A colour and a shape.
Kind = tuple[str, str]
Labels = Iterator[dict[str, object]]


@dataclass(frozen=True)
class Thing:
    colour: str
    shape: str
    place: str
    # Left, top, right and bottom, in pixels.
    box: tuple[int, int, int, int]


@dataclass(frozen=True)
class Scene:
    image: str
    things: list[Thing]
    partner: Scene | None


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


def write_scenes(
    folder: Path,
    count: int,
    seed: int = 0,
    tasks: Sequence[str] = ("retrieval", "vqa"),
    without: Kind | None = None,
    only_with: Kind | None = None,
) -> Path:
    """Write pictures to `images/` and their labels to `labels.jsonl`, and return the latter.

    `tasks` are names in LABELS. They have no effect on the pictures. No scene holds a thing of
    the kind `without`, and every scene holds one of the kind `only_with`.
    """
    if wrong := [task for task in tasks if task not in LABELS]:
        raise unknown("task", wrong[0], LABELS)
    rng, label_rng = random.Random(seed), random.Random(f"labels {seed}")
    (folder / "images").mkdir(parents=True, exist_ok=True)
    records, partner = [], None
    for number in range(count):
        things, image = _fitting_scene(rng, without, only_with), f"images/{seed}-{number:05}.png"
        draw_scene(things, rng).save(folder / image)
        # Scenes pair off, since a chain of pairs would have to lie in a single split.
        scene = Scene(image, things, partner)
        partner = None if partner else scene
        records += [record for task in tasks for record in LABELS[task](scene, label_rng)]
    labels = folder / "labels.jsonl"
    labels.write_text("".join(json.dumps(record) + "\n" for record in records))
    return labels


def _fitting_scene(rng: random.Random, without: Kind | None, only_with: Kind | None) -> list[Thing]:
    if only_with and only_with == without:
        raise UsageError(f"No scene can both hold and lack a {' '.join(only_with)}.")
    for colour, shape in filter(None, (without, only_with)):
        if colour not in COLOURS:
            raise unknown("colour", colour, COLOURS)
        if shape not in SHAPES:
            raise unknown("shape", shape, SHAPES)
    while True:
        things = random_scene(rng)
        kinds = {(thing.colour, thing.shape) for thing in things}
        if without not in kinds and only_with in (None, *kinds):
            return things


def _retrieval(scene: Scene, rng: random.Random) -> Labels:
    yield {"image": scene.image, "caption": caption(scene.things)}


def _vqa(scene: Scene, rng: random.Random) -> Labels:
    for question, answer in questions(scene.things):
        yield {"image": scene.image, "question": question, "answer": answer}


def _choice(scene: Scene, rng: random.Random) -> Labels:
    thing = rng.choice(scene.things)
    question, choices = f"Where is the {thing.shape}?", rng.sample(list(PLACES), len(PLACES))
    yield {"image": scene.image, "question": question, "choices": choices, "answer": thing.place}


def _classification(scene: Scene, rng: random.Random) -> Labels:
    thing = rng.choice(scene.things)
    colour = thing.colour if rng.random() < 0.5 else rng.choice(list(COLOURS))
    label = "entailment" if colour == thing.colour else "contradiction"
    yield {"image": scene.image, "text": f"The {thing.shape} is {colour}.", "label": label}


def _classes(scene: Scene, rng: random.Random) -> Labels:
    if len(scene.things) == 1:
        yield {"image": scene.image, "label": f"{scene.things[0].colour} {scene.things[0].shape}"}


def _explanation(scene: Scene, rng: random.Random) -> Labels:
    thing = rng.choice(scene.things)
    yield {
        "image": scene.image,
        "question": f"Where is the {thing.colour} one?",
        "answer": thing.place,
        "explanation": f"there is {caption([thing])}",
    }


def _pairs(scene: Scene, rng: random.Random) -> Labels:
    if scene.partner:
        shape = rng.choice(scene.things).shape
        both = any(thing.shape == shape for thing in scene.partner.things)
        images, text = [scene.partner.image, scene.image], f"Both pictures have a {shape}."
        yield {"images": images, "text": text, "label": both}


def _text(scene: Scene, rng: random.Random) -> Labels:
    shape = rng.choice(SHAPES)
    label = "yes" if any(thing.shape == shape for thing in scene.things) else "no"
    yield {"text": caption(scene.things), "context": f"Is there a {shape}?", "label": label}


def _translation(scene: Scene, rng: random.Random) -> Labels:
    # Only the picture tells which shape is meant.
    thing = rng.choice(scene.things)
    text = f"The shape at the {thing.place} is {thing.colour}."
    german = f"{GERMAN[thing.shape]} {GERMAN[thing.place]} ist {GERMAN[thing.colour]}."
    yield {"image": scene.image, "text": text, "translation": german}


def _grounding(scene: Scene, rng: random.Random) -> Labels:
    phrases = [f"the {thing.colour} {thing.shape}" for thing in scene.things]
    regions = [_region(t) | {"phrase": p} for t, p in zip(scene.things, phrases, strict=True)]
    sentence = " and ".join(rng.sample(phrases, len(phrases)))
    yield {"image": scene.image, "caption": sentence, "regions": regions}


def _detection(scene: Scene, rng: random.Random) -> Labels:
    regions = [_region(thing) | {"attributes": [thing.colour]} for thing in scene.things]
    yield {"image": scene.image, "regions": regions}


def _region(thing: Thing) -> dict[str, object]:
    mask = Image.new("L", (SIZE, SIZE))
    _draw_shape(ImageDraw.Draw(mask), thing, (1,))
    counts = rle.encode(np.asfortranarray(mask))["counts"].decode()
    return {"box": thing.box, "label": thing.shape, "mask": counts}


LABELS = {
    "retrieval": _retrieval,
    "vqa": _vqa,
    "choice": _choice,
    "classification": _classification,
    "classes": _classes,
    "explanation": _explanation,
    "pairs": _pairs,
    "text": _text,
    "translation": _translation,
    "grounding": _grounding,
    "detection": _detection,
}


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
