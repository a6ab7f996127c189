"""From a row of a file to a record."""

import unicodedata
from typing import Any

from vlops.core.errors import RefusedError
from vlops.core.records import SPLITS, Record, Split

SPLIT_NAMES: dict[str, Split] = {s: s for s in SPLITS} | {"dev": "val", "validation": "val"}


def to_record(row: Any) -> Record:
    """A record whose images are still file names, and whose id may be empty."""
    if isinstance(row, RefusedError):
        raise row
    if not isinstance(row, dict) or None in row:
        raise RefusedError("not a record with named fields")
    row = {name.strip().lower(): value for name, value in row.items()}
    split = _text(row.get("split"))
    if split and split.lower() not in SPLIT_NAMES:
        raise RefusedError(f"the split {split!r} is not train, val or test")
    record = Record(
        id=_text(row.get("id")) or "",
        images=_texts(row.get("images") or row.get("image")),
        caption=_text(row.get("caption")),
        question=_text(row.get("question")),
        answers=_texts(row.get("answers", row.get("answer"))),
        tags=_texts(row.get("tags")),
        split=SPLIT_NAMES[split.lower()] if split else None,
        group=_text(row.get("group")),
    )
    if not record.images:
        raise RefusedError("no image")
    if bool(record.question) != bool(record.answers) or not (record.caption or record.question):
        raise RefusedError("needs a caption, or a question with an answer")
    return record


def _text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        raise RefusedError(f"{value!r} should be text")
    return None if value is None else unicodedata.normalize("NFC", str(value).strip()) or None


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(filter(None, map(_text, value if isinstance(value, list) else [value])))
