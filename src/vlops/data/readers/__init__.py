"""Readers. Each turns one format into rows with the fields of the record format."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlops.core.errors import RefusedError, UsageError, unknown
from vlops.core.records import Split
from vlops.data.fields import Fields
from vlops.data.paths import photo_key
from vlops.data.readers import captions, coco, containers, folders, label_studio, questions
from vlops.data.readers.columns import (
    check_mapping,
    join_boxes,
    plain_name,
    record_rows,
    set_fields,
)
from vlops.data.readers.source import Entry, ReadOptions, Source, split_named
from vlops.data.values import is_empty

Reader = Callable[[Source], Iterator[Entry]]
# How a value of an unexpected shape shows itself.
MISSHAPEN = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


@dataclass(frozen=True)
class Layout:
    """What the entries of a container mean, and the keys by which they are recognised."""

    keys: set[str]
    rows: Callable[[Fields, Source], Iterable[Fields]]

    def read(self, entry: Fields, source: Source) -> Iterator[Fields]:
        for row in self.rows({plain_name(key): value for key, value in entry.items()}, source):
            # Without either, the row would pass as an example of another task.
            if not all(row["images"]) or is_empty(row.get("text", "-")):
                raise RefusedError("its image or its text is missing")
            yield row


CONTAINERS: dict[str, Reader] = {
    "jsonl": containers.json_lines,
    "json": containers.json_items,
    "csv": containers.delimited,
    "tsv": containers.delimited,
    "excel": containers.excel,
    "parquet": containers.parquet,
    "webdataset": folders.webdataset,
    "imagefolder": folders.image_folder,
}
LAYOUTS = {
    "gqa": Layout({"imageid", "question", "isbalanced"}, questions.gqa),
    "aokvqa": Layout({"imageid", "choices", "difficultdirectanswer"}, questions.aokvqa),
    "vqa-x": Layout({"imagename", "imageid", "answers", "explanation"}, questions.vqa_x),
    "act-x": Layout({"imagename", "id", "answers", "explanation"}, questions.vqa_x),
    "snli-ve": Layout({"pairid", "goldlabel", "flikr30kid"}, questions.snli_ve),
    "e-snli-ve": Layout({"pairid", "goldlabel", "flickr30kid"}, questions.snli_ve),
    "nlvr2": Layout({"identifier", "sentence", "synset"}, questions.nlvr2),
    "vcr": Layout({"imgfn", "answerchoices", "objects"}, questions.vcr),
    "label-studio": Layout({"data", "annotations"}, label_studio.label_studio),
}
# Formats whose parts refer to each other. These readers give finished rows.
WHOLE: dict[str, Reader] = {
    "coco": coco.coco,
    "mdetr": coco.coco,
    "karpathy": captions.karpathy,
    "vqa": questions.vqa,
    "flickr8k": captions.flickr8k,
    "flickr30k-entities": captions.entities,
}
SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".token"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "excel"),
    **dict.fromkeys((".tar", ".tgz"), "webdataset"),
    ".json": "json",
    ".parquet": "parquet",
}
SPLIT_LISTS = {"flickr8k": "Flickr_8k.*Images.txt", "flickr30k-entities": "*.txt"}


def find_sources(
    paths: Sequence[Path], options: ReadOptions, notes: Counter[str]
) -> Iterator[Source]:
    if options.format not in (None, *CONTAINERS, *LAYOUTS, *WHOLE):
        raise unknown("format", str(options.format), [*CONTAINERS, *LAYOUTS, *WHOLE])
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"There is no file or folder {path}.")
        files += folders.files_of(path)
    return (Source(file, options, notes) for file in files)


def read_rows(source: Source) -> Iterator[Entry]:
    """Each row's place in the file, and its fields or the error that rejects it."""
    place = ""
    try:
        format = _recognise(source)
        rows = WHOLE[format](source) if format in WHOLE else _rows(CONTAINERS[format], source)
        overrides = set_fields(source.options.values)
        listed = _listed_splits(source, format)
        for place, row in label_studio.check_controls(join_boxes(rows)):
            if isinstance(row, dict):
                row |= overrides
                _settle_split(row, listed, source)
            yield place, row
        if place:
            check_mapping(source)
    except json.JSONDecodeError as error:
        problem = containers.json_problem(error)
        raise RefusedError(f"{source.path}, line {error.lineno}: {problem}.") from None
    except (RefusedError, RecursionError, *MISSHAPEN) as error:
        where = f"{source.path}, after {place}" if place else source.path
        raise RefusedError(f"{where}: {describe(error)}.") from None


def describe(error: Exception) -> str:
    if isinstance(error, RefusedError | RecursionError):
        return containers.json_problem(error)
    return f"{error} is missing" if type(error) is KeyError else f"an unexpected value ({error})"


def _rows(entries: Reader, source: Source) -> Iterator[Entry]:
    layout = LAYOUTS.get(source.options.format or "")
    recognised = bool(source.options.format)
    # Only Label Studio's entries have columns of the user's own.
    layouts = [LAYOUTS["label-studio"]] if source.options.columns else list(LAYOUTS.values())
    for place, entry in entries(source):
        try:
            if not isinstance(entry, dict):
                raise entry if isinstance(entry, RefusedError) else RefusedError("not an object")
            if not recognised:
                keys, recognised = set(map(plain_name, entry)), True
                layout = next((known for known in layouts if known.keys <= keys), None)
            rows: list[Any] = list((layout.read if layout else record_rows)(entry, source))
        except (RefusedError, RecursionError, *MISSHAPEN) as error:
            rows = [RefusedError(describe(error))]
        yield from ((place, row) for row in rows)


def _recognise(source: Source) -> str:
    """The reader for a file. An image folder's metadata files each have their own."""
    if (asked := source.options.format) in CONTAINERS | WHOLE and asked != "imagefolder":
        return str(asked)
    if source.path.is_dir():
        return "flickr30k-entities" if (source.path / "Sentences").is_dir() else "imagefolder"
    if not (format := SUFFIXES.get(source.path.suffix.lower())):
        names = ", ".join([*CONTAINERS, *WHOLE])
        raise UsageError(f"{source.path}: name its format with --format, one of {names}.")
    if format == "json":
        return _recognise_json(source)
    _, line = next(source.numbered_lines(), ("", "")) if format in ("csv", "jsonl") else ("", "")
    if re.search(r"(?i)^[^,;\t]+\.jpe?g#\d+\s", line) and not source.options.columns:
        return "flickr8k"
    return "json" if format == "jsonl" and line.lstrip().startswith("[") else format


def _recognise_json(source: Source) -> str:
    try:
        document = source.document
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.lineno == 2:
            return "jsonl"
        raise

    def first_has(items: str, key: str) -> bool:
        found = document.get(items) if isinstance(document, dict) else None
        return isinstance(found, list) and any(type(i) is dict and key in i for i in found[:1])

    if first_has("images", "sentences"):
        return "karpathy"
    if first_has("images", "file_name") and "annotations" in document:
        return "coco"
    is_vqa = first_has("questions", "question_id") or first_has("annotations", "question_id")
    return "vqa" if is_vqa else "json"


def _listed_splits(source: Source, format: str) -> dict[str, Split]:
    files = source.options.split_lists
    if not files and format in SPLIT_LISTS:
        files = [file for file in source.home.glob(SPLIT_LISTS[format]) if split_named(file.stem)]
    listed: dict[str, Split] = {}
    for file in files:
        if not (split := split_named(file.stem)):
            raise UsageError(f"The name of {file} should say its split: train, val or test.")
        for place, name in source.beside(file).numbered_lines():
            if (other := listed.setdefault(photo_key(name), split)) != split:
                raise RefusedError(f"{file}, {place}: {name.strip()} is also listed for {other}")
    return listed


def _settle_split(row: Fields, listed: dict[str, Split], source: Source) -> None:
    """A row's split is what --set says, or else its lists, the row itself or its file's name."""
    if "split" in source.options.values:
        return
    if listed and row.get("images"):
        row["split"] = listed.get(photo_key(str(row["images"][0])))
        if not row["split"]:
            source.notes["Records whose image is in no split list were given a split"] += 1
    elif source.split and is_empty(row.get("split")):
        row["split"] = source.split
        source.notes[f"The split {source.split} was taken from the name {source.path}"] += 1
