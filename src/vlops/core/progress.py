"""Progress of long jobs: a bar on a terminal, and a log line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import batched
from typing import Protocol

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """Yield a function to call as work gets done. Silent unless vlops logs at INFO."""
    on_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}"),
        console=Console(stderr=True, quiet=not on_terminal),
        disable=not on_terminal,
    )
    task = bar.add_task(title, total=total, note="")
    started = last_line = time.monotonic()
    done = 0

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal done, last_line
        done += amount
        bar.update(task, completed=done, note=note)
        now = time.monotonic()
        if not on_terminal and done and now - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            left = timedelta(seconds=round((now - started) * (total - done) / done))
            log.info("%s: %d/%d, %s left  %s", title, done, total, left, note)

    with bar:
        yield advance


def batched_with_progress[T](title: str, items: Collection[T], size: int) -> Iterator[Sequence[T]]:
    if items:
        with progress(title, len(items)) as advance:
            for some in batched(items, size):
                yield some
                advance(len(some))
