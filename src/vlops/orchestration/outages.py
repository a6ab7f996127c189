"""Waiting on a server that may be down for a while."""

import time
from collections.abc import Callable

from vlops.core.errors import VlopsError

TIMEOUTS = (10, 60)  # Seconds to connect, and to read.
LONGEST_OUTAGE = 600


class UnreachableError(VlopsError):
    """The server is down, which may pass."""


def wait_for[T](look: Callable[[], T | None], seconds_between: float) -> T:
    """The first thing that `look` finds."""
    answered = time.monotonic()
    while True:
        try:
            if (found := look()) is not None:
                return found
            answered = time.monotonic()
        except UnreachableError:
            if time.monotonic() - answered > LONGEST_OUTAGE:
                raise
        time.sleep(seconds_between)
