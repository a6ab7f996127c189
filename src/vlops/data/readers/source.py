"""A file being read, and the options that say how."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vlops.core.errors import RefusedError, UsageError
from vlops.core.records import Split
from vlops.data.fields import SPLIT_NAMES
from vlops.data.values import printable

MAX_LINE = 64 * 2**20
MAX_JSON_BYTES = 4 * 2**30

# Where something stands in its file, such as "line 7", and its value or why it cannot be read.
Entry = tuple[str, Any]


@dataclass(frozen=True)
class ReadOptions:
    # The images' folder, if they are not beside the file.
    images: Path | None = None
    format: str | None = None
    # `FIELD=COLUMN` for columns with other names, or with no header each column's field.
    columns: Sequence[str] = ()
    # Fields to set in every record.
    values: Mapping[str, str] = field(default_factory=dict)
    # Files that each list the images of the split that their name says.
    split_lists: Sequence[Path] = ()
    encoding: str = "utf-8"


@dataclass(frozen=True)
class Embedded:
    """An image that lies inside the file that labels it."""

    name: str
    data: bytes


@dataclass
class Source:
    path: Path
    options: ReadOptions
    # What was done with the file that its owner should know, and how many times.
    notes: Counter[str]
    # The names that its entries have had so far, to which `--columns` can refer.
    columns: set[str] = field(default_factory=set)

    def beside(self, path: Path) -> Source:
        return Source(path, self.options, self.notes)

    @cached_property
    def name(self) -> str:
        return printable(self.path)

    @property
    def home(self) -> Path:
        """The folder that the file's paths start from."""
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def split(self) -> Split | None:
        """The split that the file's name says, or for `metadata.*` and shards, its folder's."""
        by_folder = self.path.stem == "metadata" or self.path.stem.isdecimal()
        name = self.path.resolve().parent.name if by_folder else self.path.stem
        return (
            SPLIT_NAMES.get(name.lower()) if by_folder or self.path.is_dir() else split_named(name)
        )

    def lines(self) -> Iterator[str]:
        try:
            encoding = codecs.lookup(self.options.encoding).name
        except LookupError:
            raise UsageError(f"Unknown encoding {self.options.encoding!r}.") from None
        with self.path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, self._longest), ""), 1):
                if len(line) == self._longest:
                    raise RefusedError(f"line {number} is over the limit of {MAX_LINE >> 20} MiB")
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    raise RefusedError(
                        f"line {number} is not {encoding} text. Save the file as UTF-8, or name "
                        "its encoding, as in --encoding cp1252 or --encoding utf-16"
                    )
                yield line.removeprefix("\ufeff")

    def numbered_lines(self) -> Iterator[tuple[str, str]]:
        return ((f"line {n}", line) for n, line in enumerate(self.lines(), 1) if line.strip())

    @cached_property
    def document(self) -> Any:
        """The whole file as JSON."""
        if self.path.stat().st_size > MAX_JSON_BYTES:
            raise RefusedError(f"over the limit of {MAX_JSON_BYTES >> 30} GiB: use JSON Lines")
        return json.loads("".join(self.lines()), object_pairs_hook=unique_keys)

    @property
    def _longest(self) -> int:
        return MAX_JSON_BYTES if self.path.suffix.lower() == ".json" else MAX_LINE


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object, where `json` would keep only the last of a repeated key."""
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RefusedError(f"the key {key!r} is repeated in one object")
    return result


def numbered(noun: str, items: Any) -> Iterator[Entry]:
    return ((f"{noun} {number}", item) for number, item in enumerate(items, 1))


def split_named(name: str) -> Split | None:
    """The split that a name such as `captions_val2017` or `v7w.DevImages` says, if just one."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {split for word in words if (split := SPLIT_NAMES.get(word.lower()))}
    return splits.pop() if len(splits) == 1 else None
