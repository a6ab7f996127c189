"""The record format, and the names that its fields go by in people's files."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from vlops.core.errors import RefusedError, UsageError, unknown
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
# A column that picks the right one, so that numbered answers beside it are choices.
PICKS_ONE = re.compile(r"(correct|right)(answer|choice|option|index|idx)*|solution")
# How GLUE's tables name a context, a text and a label.
SENTENCE_PAIRS = (
    ("sentence1", "sentence2", "goldlabel"),
    ("sentence1", "sentence2", "label"),
    ("sentence", "question", "label"),
    ("question1", "question2", "isduplicate"),
    ("question1", "question2", "label"),
    ("1string", "2string", "quality"),
)
LIKE_AN_IMAGE = re.compile(r"image|img|photo|picture|(?<![a-z])pics?(?![a-z])", re.IGNORECASE)
# The fields that become `regions` while a row is read.
BOX_PARTS = {"region", "objects", "width", "height", "box", "bbox", "phrase", *CORNERS}
# Of the rows that give one box each, any may state these for all.
UNITED, AGREED = ("tags", "explanations"), ("group", "size", "frame", "box_format")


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


@lru_cache
def mapped_columns(mapping: tuple[str, ...]) -> dict[str, Column]:
    """What `--columns FIELD=NAME` asks for, by plain name."""
    pairs = [item.split("=", 1) for item in mapping if "=" in item]
    chosen = {plain_name(name): known_column(field)._replace(rank=-1) for field, name in pairs}
    if len(chosen) < len(pairs):
        raise UsageError("--columns names a column twice, but it can fill only one field.")
    return chosen


def check_mapping(source: Source) -> None:
    """Once a file is read, every column that `--columns` names must have been in it."""
    seen = set(map(plain_name, source.columns))
    for _, equals, name in (item.partition("=") for item in source.options.columns):
        if equals and plain_name(name) not in seen:
            if not seen:
                raise UsageError(f"{source.name} has no columns for --columns to name.")
            raise UsageError(f"{source.name}: {unknown('column', name, source.columns)}")


def set_fields(values: Mapping[str, str]) -> Fields:
    """What `--set` puts in every row."""
    for name in values:
        if known_column(name).field in (*BOX_PARTS, "regions"):
            raise UsageError(
                f"--set cannot set {name}. For boxes it sets size, frame or box_format."
            )
    fields = name_fields(dict(values))
    if "captions" in fields:
        fields["caption"] = "|".join(fields.pop("captions"))
    return fields


@lru_cache(maxsize=4096)
def match_columns(names: tuple[str, ...], mapping: tuple[str, ...]) -> dict[str, Column]:
    """The columns to read, and the field that each fills."""
    chosen, found = mapped_columns(mapping), {}
    for name in names:
        if column := chosen.get(plain := plain_name(name)) or KNOWN.get(plain):
            found[name] = column
        elif match := NUMBERED.fullmatch(plain):
            found[name] = Column(f"{match[1] or 'choice'}s", False, None)
    found |= _sentence_pair(names, found)
    picked = any(PICKS_ONE.fullmatch(plain_name(name)) for name in names) or any(
        column.field in ("answers", "right_choice") for column in chosen.values()
    )
    if picked and all(column.field != "choices" for column in found.values()):
        numbered = [name for name, c in found.items() if (c.field, c.rank) == ("answers", None)]
        found |= dict.fromkeys(numbered, Column("choices", False, None))
    for name in found:
        if sum(plain_name(other) == plain_name(name) for other in names) > 1:
            raise RefusedError(f"there are two columns named {name!r}: rename one")
    ranked = [(column.field, column.rank) for column in found.values() if column.rank is not None]
    best = dict(sorted(ranked, reverse=True))
    return {name: c for name, c in found.items() if c.rank in (None, best.get(c.field))}


def _sentence_pair(names: tuple[str, ...], found: dict[str, Column]) -> dict[str, Column]:
    """The columns of a labelled pair of sentences, in a table that holds no other example."""
    by_plain = {plain_name(name): name for name in names}
    for layout in SENTENCE_PAIRS:
        if by_plain.keys() >= set(layout):
            columns = [by_plain[name] for name in layout]
            others = {c.field for n, c in found.items() if n not in columns or c.rank == -1}
            if others <= {"id", "split", "tags", "group"}:
                return dict(
                    zip(columns, map(KNOWN.__getitem__, ("context", "text", "label")), strict=True)
                )
    return {}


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


def read_fields(entry: dict[str, Any], source: Source) -> Fields:
    """An entry's fields. One that has lost its image must not pass as text alone."""
    mapping = tuple(source.options.columns)
    source.columns.update(entry)
    fields = name_fields(entry, mapping)
    left_out = entry.keys() - match_columns(tuple(entry), mapping).keys() - {""}
    for name in left_out:
        source.notes[f"The column {name!r} is not a field, and was left out"] += 1
    if all(map(is_empty, fields.get("images", ()))) and "images" not in set_fields(
        source.options.values
    ):
        if "images" in fields and entry.get("images") not in ([], "[]"):
            raise RefusedError("no image is named: for text alone, leave out the image column")
        if "images" not in fields and (alike := sorted(filter(LIKE_AN_IMAGE.search, left_out))):
            raise RefusedError(
                f"no image is named: add --columns image={alike[0]}, or --set image= for text alone"
            )
        source.notes["Records that name no image were read as text alone"] += 1
    return fields


def record_rows(entry: dict[str, Any], source: Source) -> Iterator[Fields]:
    """An entry in the record format: a row for each caption that it has."""
    fields = read_fields(entry, source)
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
    """Make one row of those that each give one box of the same image, wording and answer."""
    joined: dict[str, list[tuple[str, Fields]]] = {}
    apart = {"id", *BOX_PARTS, *UNITED, *AGREED}
    for place, row in rows:
        if isinstance(row, dict) and "region" in row:
            key = [(k, row[k]) for k in sorted(row.keys() - apart) if not is_empty(row[k])]
            joined.setdefault(repr(key), []).append((place, row))
        else:
            yield place, row
    for parts in joined.values():
        yield ", ".join(place for place, _ in parts), _join([row for _, row in parts])


def _join(rows: list[Fields]) -> Fields | RefusedError:
    whole = rows[0] | {"regions": [row["region"] for row in rows]}
    for name in UNITED:
        whole[name] = list(rows[0].get(name, ()))
        for row in rows[1:]:
            whole[name] += [item for item in row.get(name, ()) if item not in whole[name]]
    for name in AGREED:
        stated = [row[name] for row in rows if not is_empty(row.get(name))]
        if any(value != stated[0] for value in stated):
            return RefusedError(f"these rows give the boxes of one image, but differ in its {name}")
        whole[name] = next(iter(stated), None)
    return whole


def _gather_regions(fields: Fields) -> None:
    if not all(is_empty(fields.get(corner)) for corner in CORNERS):
        fields["box"] = [fields.get(corner) for corner in CORNERS]
    if not (is_empty(fields.get("box")) and is_empty(fields.get("bbox"))):
        parts = {name: fields.pop(name, None) for name in ("box", "bbox", "label", "phrase")}
        fields["region"] = {name: part for name, part in parts.items() if not is_empty(part)}
    elif isinstance(objects := fields.get("objects"), dict):  # As Hugging Face lays them out.
        if not (keys := [k for k in ("category", "categories", "label", "labels") if k in objects]):
            raise RefusedError("`objects` needs a list `category` or `label` beside `bbox`")
        pairs = zip(objects["bbox"], objects[keys[0]], strict=True)
        fields["regions"] = [{"bbox": box, "label": label} for box, label in pairs]
    elif "regions" in fields:
        fields["regions"] = None if is_empty(fields["regions"]) else to_list(fields["regions"])
    if not is_empty(fields.get("width")):
        fields.setdefault("size", [fields["width"], fields.get("height")])
