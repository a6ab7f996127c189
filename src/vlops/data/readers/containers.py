"""Files that hold a series of entries: JSON Lines, JSON, CSV, TSV, Excel and Parquet."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from vlops.core.errors import RefusedError
from vlops.data.readers.columns import known_column, match_columns, plain_name
from vlops.data.readers.source import Embedded, Entry, Source, numbered, split_named, unique_keys
from vlops.data.values import is_empty

# How far down a table its header is looked for.
HEAD = 50
SEPARATORS = "\t,;|"
SWALLOWED_ROW = re.compile(r"\n.*\.(jpe?g|png|webp|tiff?|heic)(#\d+)?\s*[,;\t|]", re.IGNORECASE)
JSON = json.JSONDecoder(object_pairs_hook=unique_keys)
NO_HEADER = (
    "no header names its columns, such as `image` and `caption`. Name them with --columns: "
    "`image=Photo,caption=Title` if they have other names, or `image,caption` if they have none"
)


def json_lines(source: Source) -> Iterator[Entry]:
    for place, line in source.numbered_lines():
        try:
            yield place, JSON.decode(line)
        except (ValueError, RecursionError, RefusedError) as error:
            yield place, RefusedError(json_problem(error))


def json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON at column {error.colno}: {error.msg}"
    return "nested too deeply" if type(error) is RecursionError else str(error)


def json_items(source: Source) -> Iterator[Entry]:
    """A list of entries, bare or under one key, or an object of entries by their ids."""
    document = source.document
    if not isinstance(document, dict):
        return numbered("record", document if isinstance(document, list) else [document])
    if document and all(isinstance(value, dict) for value in document.values()):
        return ((f"record {key!r}", {"id": key} | value) for key, value in document.items())
    lists = {k: v for k, v in document.items() if v and type(v) is list and type(v[0]) is dict}
    if not lists or "regions" in lists:
        return numbered("record", [document])
    if len(lists) > 1 and not all(map(split_named, lists)):
        raise RefusedError(f"it has several lists ({', '.join(lists)}): keep one, or use --format")
    return chain.from_iterable(_part(k, numbered("record", v)) for k, v in lists.items())


def delimited(source: Source) -> Iterator[Entry]:
    head = list(islice(source.lines(), HEAD))
    if not "".join(head).strip():
        return iter(())

    def fit(separator: str) -> int:
        rows = [c for _, c in _cells(head, separator, separator == "\t") if isinstance(c, list)]
        if names := _given_names(source):
            return sum(len(cells) == len(names) for cells in rows)
        return max((len(_known(cells, source)) for cells in rows), default=0)

    separator = max(SEPARATORS, key=fit)
    unquoted = separator == "\t" and _is_unquoted(source)
    return _table(_cells(source.lines(), separator, unquoted), source)


def _is_unquoted(source: Source) -> bool:
    """Many tab-separated files have no quoting: it would break its rules, or join whole rows."""
    joins_lines = False
    for place, cells in _cells(source.lines(), "\t"):
        if isinstance(cells, RefusedError):
            return True
        joins_lines = joins_lines or place.startswith("lines")
    if not joins_lines:
        return False
    tabs = {line.count("\t") for line in source.lines() if line.strip()}
    return len(tabs) == 1 and tabs != {0}


def excel(source: Source) -> Iterator[Entry]:
    try:
        with source.path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names
        }
    except CalamineError as error:
        raise RefusedError(f"not a spreadsheet: {error}") from None
    tables = 0
    for name, sheet in sheets.items():
        rows = list(numbered("row", sheet.to_python(skip_empty_area=False)))
        if _given_names(source) or _header(rows[:HEAD], source) is not None:
            tables += 1
            yield from _part(name, _table(iter(rows), source))
        elif rows:
            source.notes[f"The sheet {name!r} has no header with fields, and was left out"] += 1
    if not tables:
        raise RefusedError(NO_HEADER)


def parquet(source: Source) -> Iterator[Entry]:
    with pq.ParquetFile(source.path) as file:
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features") or {}
        for name, column in match_columns(tuple(features), tuple(source.options.columns)).items():
            if column.field == "right_choice":  # A position stays a number.
                del features[name]
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        for place, row in numbered("row", rows):
            name, named = f"{source.path.name}, {place}", _name_classes(row, features)
            yield place, {column: _unpack(value, name) for column, value in named.items()}


def _name_classes(value: Any, feature: Any) -> Any:
    """Hugging Face stores a class as its position among the feature's names, or -1 for none."""
    if not feature or not isinstance(feature, list | dict):
        return value
    if isinstance(feature, list) or {"_type", "feature"} <= feature.keys():
        return _name_classes(value, feature[0] if isinstance(feature, list) else feature["feature"])
    if isinstance(value, list):
        return [_name_classes(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: _name_classes(item, feature.get(key)) for key, item in value.items()}
    if feature.get("_type") == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if value in range(len(feature["names"])) else None
    return value


def _unpack(value: Any, name: str) -> Any:
    """Hugging Face stores an image as its `bytes`, or its `path`, or both."""
    if isinstance(value, list):
        return [_unpack(item, name) for item in value]
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return Embedded(value["path"] or name, value["bytes"]) if value["bytes"] else value["path"]
    return Embedded(name, value) if isinstance(value, bytes) else value


def _part(name: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """The entries of one sheet or list, whose name may say their split."""
    split = split_named(name)
    for place, entry in entries:
        if split and isinstance(entry, dict) and "split" not in map(plain_name, entry):
            entry["split"] = split
        yield f"{name}, {place}", entry


def _cells(lines: Iterable[str], separator: str, unquoted: bool = False) -> Iterator[Entry]:
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    while True:
        first = reader.line_num + 1
        try:
            cells: Any = next(reader)
            if reader.line_num > first and any(map(SWALLOWED_ROW.search, cells)):
                raise csv.Error("a cell runs on into other rows")
        except StopIteration:
            return
        except csv.Error as error:
            cells = RefusedError(f"a stray quotation mark or an overlong cell ({error})")
        last = reader.line_num
        yield f"line {first}" if first == last else f"lines {first}-{last}", cells


def _table(rows: Iterator[Entry], source: Source) -> Iterator[Entry]:
    if not (names := _given_names(source)):
        head = list(islice(rows, HEAD))
        if (start := _header(head, source)) is None:
            raise RefusedError(NO_HEADER)
        names, rows = _names(head[start][1]), chain(head[start + 1 :], rows)
        if above := sum(not _is_blank(cells) for _, cells in head[:start]):
            source.notes["Rows above the header were left out"] += above
    match_columns(tuple(names), tuple(source.options.columns))  # Refuses a repeated column.
    for place, cells in rows:
        if isinstance(cells, RefusedError):
            yield place, cells
        elif not _is_blank(cells[len(names) :]):
            problem = f"{len(cells)} cells for {len(names)} named columns: is a quote missing?"
            yield place, RefusedError(problem)
        elif not _is_blank(cells) and cells[: len(names)] != names:
            yield place, dict(zip(names, [*cells, *[""] * len(names)], strict=False))


def _header(rows: Sequence[Entry], source: Source) -> int | None:
    """The first of the rows that name the most fields. One is enough only for plain texts."""
    known = [_known(cells, source) if isinstance(cells, list) else set() for _, cells in rows]
    best = max(known, key=len, default=set())
    return known.index(best) if len(best) > 1 or best & {"text", "images"} else None


def _known(cells: list[Any], source: Source) -> set[str]:
    names = tuple({plain_name(name): name for name in _names(cells)}.values())
    return {column.field for column in match_columns(names, tuple(source.options.columns)).values()}


def _names(cells: list[Any]) -> list[str]:
    names = [str(cell).strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _given_names(source: Source) -> list[str]:
    """The columns of a table without a header. `-` stands for one to leave out."""
    names = ["" if name == "-" else name for name in source.options.columns if "=" not in name]
    for name in filter(None, names):
        known_column(name)
    return names


def _is_blank(cells: Any) -> bool:
    return isinstance(cells, list) and all(map(is_empty, cells))
