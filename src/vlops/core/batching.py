"""Working through many items, some at a time."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from vlops.core.progress import progress

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """itertools has this from Python 3.12."""
    rest = iter(items)
    while some := list(islice(rest, size)):
        yield some


def batched_with_progress(title: str, items: Collection[T], size: int) -> Iterator[list[T]]:
    if items:
        with progress(title, len(items)) as advance:
            for some in batched(items, size):
                yield some
                advance(len(some))
