"""Single values as files hold them: text stays text, and numbers stay numbers."""

import ast
import json
import math
import re
import reprlib
import unicodedata
from contextlib import suppress
from typing import Any

from vlops.core.errors import RefusedError

MAX_TEXT = 100_000
UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")
BRACKETED = re.compile(r"""\s*\[\s*(['"{\[\d-].*)?]\s*""", re.DOTALL)
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def to_text(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        if isinstance(value, list | dict | bytes):
            raise RefusedError(f"{reprlib.repr(value)} should be text")
        if is_empty(value):
            return None
        # A spreadsheet holds 2 as 2.0.
        whole = isinstance(value, float) and value.is_integer()
        return str(int(value) if whole else value).lower()
    if len(value) > MAX_TEXT:
        raise RefusedError(f"a text is over the limit of {MAX_TEXT:,} characters")
    if found := UNPRINTABLE.search(value):
        raise RefusedError(f"{reprlib.repr(value)} holds the control character {found[0]!r}")
    return unicodedata.normalize("NFC", value.strip().replace("\xa0", " ")) or None


def printable(name: object) -> str:
    """A file's name, with any bytes that are not UTF-8 spelt out."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def to_texts(values: list[Any] | None) -> tuple[str, ...]:
    return tuple(filter(None, map(to_text, values))) if values else ()


def to_list(value: Any) -> list[Any]:
    """A list, or a cell that holds one: as JSON, as Python prints it, or with `|` between items."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [] if is_empty(value) else [value]
    if not BRACKETED.fullmatch(value):
        return value.split("|")
    with suppress(ValueError):
        return json.loads(value)
    # Python would join the items of an array that NumPy printed without commas.
    if not re.search(r"['\"]\s+['\"]", value):
        with suppress(ValueError, SyntaxError, MemoryError):
            return list(ast.literal_eval(value.strip()))
    raise RefusedError(f'{reprlib.repr(value)} is not a list: write ["a", "b"] or a|b')


def to_numbers(value: Any, what: str, count: int | None = None) -> list[float]:
    items = re.split(r"[\s,;|x]+", value.strip("[]() ")) if isinstance(value, str) else value
    try:
        numbers = [*map(_number, items if isinstance(items, list | tuple) else [items])]
        if count in (None, len(numbers)) and all(map(math.isfinite, numbers)):
            return numbers
    except TypeError, ValueError:
        pass
    wanted = "a number" if count == 1 else f"{count or 'only'} numbers"
    raise RefusedError(f"{what} should be {wanted}, not {reprlib.repr(value)}")


def _number(value: Any) -> float:
    # In 1,234 the comma may as well set off thousands, so that stays an error.
    decimal_comma = isinstance(value, str) and not re.search(r",\d{3}\s*$", value)
    return float(value.replace(",", ".") if decimal_comma else value)


def to_option(value: Any, what: str, options: dict[str, Any]) -> Any:
    """What `options` has for a word, in any letter case. None for an empty value."""
    if (word := to_text(value)) and word.lower() not in options:
        raise RefusedError(f"{what} should be one of {', '.join(options)}, not {word!r}")
    return options[word.lower()] if word else None
