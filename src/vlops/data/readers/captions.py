"""Published sets of captions: Flickr8k, Flickr30k Entities and Karpathy's splits."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from vlops.core.errors import RefusedError
from vlops.data.fields import Fields
from vlops.data.paths import PhotoId
from vlops.data.readers.columns import CORNERS
from vlops.data.readers.source import Entry, Source

FLICKR8K_LINE = re.compile(r"\s*((\S.*?)#\d+)\s+([^\t]*?)\s*$")
PHRASE = re.compile(r"\[/EN#(\d+)/(\S+) ([^]]+)]")


def flickr8k(source: Source) -> Iterator[Entry]:
    for place, line in source.numbered_lines():
        if match := FLICKR8K_LINE.match(line):
            yield place, {"id": match[1], "images": [match[2]], "caption": match[3]}
        else:
            yield place, RefusedError("should be PHOTO#NUMBER, a tab and a caption")


def karpathy(source: Source) -> Iterator[Entry]:
    for number, image in enumerate(source.document["images"], 1):
        name = PhotoId(f"{image.get('filepath', '')}/{image['filename']}".lstrip("/"))
        for position, sentence in enumerate(image["sentences"], 1):
            row = {"images": [name], "caption": sentence.get("raw"), "split": image["split"]}
            yield f"image {number}, sentence {position}", row | {"id": f"{name}#{position - 1}"}


def entities(source: Source) -> Iterator[Entry]:
    for file in sorted((source.path / "Sentences").glob("*.txt")):
        try:
            size, boxes = _annotations(source.path / "Annotations" / f"{file.stem}.xml")
        except (OSError, ElementTree.ParseError, ValueError) as error:
            yield f"Sentences/{file.name}", RefusedError(f"its boxes cannot be read: {error}")
            continue
        for number, (place, line) in enumerate(source.beside(file).numbered_lines()):
            row = {"images": [PhotoId(file.stem)], "size": size, **_sentence(line.strip(), boxes)}
            yield f"Sentences/{file.name}, {place}", row | {"id": f"{file.stem}#{number}"}


def _annotations(file: Path) -> tuple[list[str | None], dict[str | None, list[tuple]]]:
    """An image's declared size, and the boxes of each thing that its sentences mention."""
    root, boxes = ElementTree.parse(file), defaultdict(list)
    for thing in root.findall("object[bndbox]"):
        left, top, right, bottom = (float(thing.findtext(f"bndbox/{c}", "")) for c in CORNERS)
        for name in thing.findall("name"):
            # Pixels are counted from 1, and both ends belong to the box.
            boxes[name.text].append((left - 1, top - 1, right, bottom))
    return [root.findtext("size/width"), root.findtext("size/height")], boxes


def _sentence(line: str, boxes: dict[str | None, list[tuple]]) -> Fields:
    regions: dict[tuple, Fields] = {}
    while match := PHRASE.search(line):
        thing, kind, words = match.groups()
        line = line[: match.start()] + words + line[match.end() :]
        for box in boxes[thing]:
            region = regions.setdefault(box, {"box": box, "label": kind.split("/")[0], "spans": []})
            region["spans"].append([match.start(), match.start() + len(words)])
    return {"caption": line, "regions": list(regions.values())}
