"""What differs between two sets of records."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from vlops.core.records import Record
from vlops.data.kinds import given, tasks_of


@dataclass(frozen=True)
class Changes:
    added: list[Record]
    # Each as it was and as it is.
    corrected: list[tuple[Record, Record]]
    removed: list[Record]
    unchanged: int


def compare(before: Iterable[Record], after: Iterable[Record]) -> Changes:
    """A record is corrected if it keeps its id, or else its images, input and tasks."""
    added = {record.id: record for record in after}
    corrected, unchanged = [], 0
    gone = defaultdict(list)
    for old in before:
        if (new := added.pop(old.id, None)) is None:
            gone[_subject(old)].append(old)
        elif new is old or new == old:
            unchanged += 1
        else:
            corrected.append((old, new))
    for new in list(added.values()) if gone else ():
        if olds := gone.get(_subject(new)):
            corrected.append((olds.pop(), added.pop(new.id)))
    removed = [old for olds in gone.values() for old in olds]
    return Changes(list(added.values()), corrected, removed, unchanged)


def _subject(record: Record) -> tuple[object, ...]:
    return record.images, given(record), *tasks_of(record)
