"""The errors that users see. Each message names the cause and what to do next."""

from collections.abc import Iterable
from difflib import get_close_matches


class VlopsError(Exception):
    """The root of every expected failure."""

    exit_code = 1


class UsageError(VlopsError):
    """A wrong command, name or setting."""

    exit_code = 2


class RefusedError(VlopsError):
    """Bad data, a failed gate or a failed verification."""

    exit_code = 3


class InconclusiveError(VlopsError):
    """Too little evidence to decide either way."""

    exit_code = 4


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest ones that do."""
    choices = sorted(known)
    if close := get_close_matches(name, choices, n=1):
        hint = f"Did you mean {close[0]!r}?"
    else:
        hint = f"Choose from: {', '.join(choices)}." if choices else "There are none yet."
    return UsageError(f"Unknown {kind} {name!r}. {hint}")
