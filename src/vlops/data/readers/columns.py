"""The record format, and the names that its fields go by in people's files."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from vlops.core.errors import RefusedError, unknown
from vlops.data.fields import Fields
from vlops.data.readers.source import Source
from vlops.data.values import is_empty, to_list

# Where a file has several of a field's names, the first counts.
NAMES = {
    "id": "id",
    "images": "images image file_names file_name image_path image_file image_name image_file_name "
    "file_path img img_path photo picture file path",
    "captions": "captions caption description alt_text",
    "question": "question",
    "answers": "answers answer correct_answer",
    "choices": "choices options",
    "right_choice": "right_choice correct_choice",
    "text": "text hypothesis sentence statement",
    "context": "context premise",
    "label": "label gold_label class class_name",
    "translation": "translation",
    "explanations": "explanations explanation rationales rationale",
    "tags": "tags tag",
    "split": "split",
    "group": "group",
    **{
        name: name
        for name in "regions objects size width height frame box_format box bbox phrase".split()
    },
    **{corner: corner for corner in ("xmin", "ymin", "xmax", "ymax")},
}
LISTS = {"images", "captions", "answers", "choices", "explanations", "tags"}
CORNERS = ("xmin", "ymin", "xmax", "ymax")
NUMBERED = re.compile(r"(image|caption|answer|explanation|tag)\d+|(?:choice|option)(?:\d+|[a-h])")


class Column(NamedTuple):
    field: str
    # Whether each cell holds a list.
    plural: bool
    # Of a field's columns those with the lowest rank are read, and all numbered ones (None).
    rank: int | None


KNOWN = {
    name.replace("_", ""): Column(field, name.endswith("s"), rank)
    for field, names in NAMES.items()
    for rank, name in enumerate(names.split())
}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def known_column(name: str) -> Column:
    if plain_name(name) not in KNOWN:
        raise unknown("field", name, (names.split()[0] for names in NAMES.values()))
    return KNOWN[plain_name(name)]


@lru_cache(maxsize=4096)
def match_columns(names: tuple[str, ...], mapping: tuple[str, ...]) -> dict[str, Column]:
    """The columns to read, and the field that each fills."""
    chosen = {
        plain_name(name): known_column(field)._replace(rank=-1)
        for field, equals, name in (item.partition("=") for item in mapping)
        if equals
    }
    found = {}
    for name in names:
        if column := chosen.get(plain := plain_name(name)) or KNOWN.get(plain):
            found[name] = column
        elif match := NUMBERED.fullmatch(plain):
            found[name] = Column(f"{match[1] or 'choice'}s", False, None)
    for name in found:
        if sum(plain_name(other) == plain_name(name) for other in names) > 1:
            raise RefusedError(f"there are two columns named {name!r}: rename one")
    ranked = [(column.field, column.rank) for column in found.values() if column.rank is not None]
    best = dict(sorted(ranked, reverse=True))
    return {name: c for name, c in found.items() if c.rank in (None, best.get(c.field))}


def name_fields(entry: dict[str, Any], mapping: Sequence[str] = ()) -> Fields:
    fields: Fields = {}
    for name, column in match_columns(tuple(entry), tuple(mapping)).items():
        value = entry[name]
        if column.field in LISTS:
            items = to_list(value) if column.plural or isinstance(value, list) else [value]
            fields.setdefault(column.field, []).extend(items)
        else:
            fields[column.field] = value
    return fields


def record_rows(entry: dict[str, Any], source: Source) -> Iterator[Fields]:
    """An entry in the record format: a row for each caption that it has."""
    mapping = tuple(source.options.columns)
    fields = name_fields(entry, mapping)
    for name in entry.keys() - match_columns(tuple(entry), mapping).keys() - {""}:
        source.notes[f"The column {name!r} is not a field, and was left out"] += 1
    if all(map(is_empty, fields.get("images", ()))):
        if "images" in fields and not fields.keys() & {"label", "translation", "choices"}:
            raise RefusedError("no image is named")
        source.notes["Records that name no image were read as text alone"] += 1
    if "answers" in fields:
        fields["answers"] = [a["answer"] if isinstance(a, dict) else a for a in fields["answers"]]
    _gather_regions(fields)
    captions = [caption for caption in fields.pop("captions", ()) if not is_empty(caption)]
    for number, caption in enumerate(captions or [None]):
        row = fields | {"caption": caption}
        if len(captions) > 1 and not is_empty(row.get("id")):
            row["id"] = f"{row['id']}#{number}"
        yield row


def join_boxes(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Make one row of those that each give one box of the same image and wording."""
    joined: dict[str, tuple[list[str], Fields]] = {}
    for place, row in rows:
        if isinstance(row, dict) and "region" in row:
            key = repr([row.get(name) for name in ("images", "caption", "text", "split")])
            places, first = joined.setdefault(key, ([], row | {"regions": []}))
            places.append(place)
            first["regions"].append(row["region"])
        else:
            yield place, row
    yield from ((", ".join(places), row) for places, row in joined.values())


def _gather_regions(fields: Fields) -> None:
    if not all(is_empty(fields.get(corner)) for corner in CORNERS):
        fields["box"] = [fields.get(corner) for corner in CORNERS]
    if not (is_empty(fields.get("box")) and is_empty(fields.get("bbox"))):
        parts = {name: fields.pop(name, None) for name in ("box", "bbox", "label", "phrase")}
        fields["region"] = {name: part for name, part in parts.items() if not is_empty(part)}
    elif isinstance(objects := fields.get("objects"), dict):  # As Hugging Face lays them out.
        labels = next(objects[k] for k in ("category", "categories", "label") if k in objects)
        pairs = zip(objects["bbox"], labels, strict=True)
        fields["regions"] = [{"bbox": box, "label": label} for box, label in pairs]
    elif "regions" in fields:
        fields["regions"] = None if is_empty(fields["regions"]) else to_list(fields["regions"])
    if not is_empty(fields.get("width")):
        fields.setdefault("size", [fields["width"], fields.get("height")])
