"""Checking where a file is to be written, before the work that fills it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from vlops.core.errors import UsageError


def check_target(path: Path, suffixes: Sequence[str], inputs: Iterable[Path] = ()) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, such as {path / 'out'}{suffixes[0]}.")
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"The name {path} should end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise UsageError(f"There is no folder {path.parent} to write {path.name} in.")
    if path.exists() and any(map(path.samefile, inputs)):
        raise UsageError(f"{path} is an image of the request, and would be lost. Name a new file.")
