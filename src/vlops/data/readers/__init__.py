"""Readers: each turns one format into rows with the fields of the record format."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlops.core.errors import RefusedError, UsageError, unknown

# Where in the file, and its fields or why they cannot be read.
Row = tuple[str, Any]


def read_rows(file: Path, format: str | None) -> Iterator[Row]:
    if not file.is_file():
        raise UsageError(f"{file} is not a file.")
    format = format or SUFFIXES.get(file.suffix.lower())
    if format not in READERS:
        raise unknown("format", format or file.suffix, READERS)
    try:
        yield from READERS[format](file)
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise RefusedError(f"{file} cannot be read as {format}: {error!r}") from None


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    with file.open(encoding="utf-8-sig") as lines:
        yield from ((f"line {n}", line) for n, line in enumerate(lines, 1) if line.strip())


def _jsonl(file: Path) -> Iterator[Row]:
    for place, line in _lines(file):
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            yield place, RefusedError(f"not JSON: {error.msg}")


def _csv(file: Path) -> Iterator[Row]:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        reader = csv.DictReader(lines, strict=True)
        yield from ((f"line {reader.line_num}", row) for row in reader)


def _coco(file: Path) -> Iterator[Row]:
    content = json.loads(file.read_bytes())
    names = {image["id"]: image["file_name"] for image in content["images"]}
    for n, entry in enumerate(content["annotations"], 1):
        yield f"annotation {n}", {"image": names[entry["image_id"]], "caption": entry["caption"]}


def _flickr8k(file: Path) -> Iterator[Row]:
    splits = {
        name.strip(): split
        for split in ("train", "dev", "test")
        for listing in file.parent.glob(f"Flickr_8k.{split}Images.txt")
        for _, name in _lines(listing)
    }
    for place, line in _lines(file):
        if match := re.match(r"((.+)#\d+)\t(.*)", line):
            key, image, caption = match.groups()
            yield place, {"id": key, "image": image, "caption": caption, "split": splits.get(image)}
        else:
            yield place, RefusedError("not `PHOTO#N`, a tab and a caption")


READERS = {"jsonl": _jsonl, "csv": _csv, "coco": _coco, "flickr8k": _flickr8k}
SUFFIXES = {".jsonl": "jsonl", ".csv": "csv", ".json": "coco", ".txt": "flickr8k"}
