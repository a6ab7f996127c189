"""Records for training, which are never all in memory."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from vlops.core.preprocessing import Wording
from vlops.core.project import Project
from vlops.core.records import Record, Split
from vlops.data.datasets import open_dataset
from vlops.tasks import TASKS
from vlops.tasks.base import Task

AS_JSON = TypeAdapter(Record)


@dataclass(frozen=True)
class Streamed:
    """Some splits of some datasets. Each pass over them reads their files again."""

    project: Project
    data: Sequence[str]
    splits: Sequence[Split]

    def __iter__(self) -> Iterator[Record]:
        for ref in self.data:
            records = open_dataset(self.project, ref).stream()
            yield from (record for record in records if record.split in self.splits)


class RecordFile:
    """Records in a temporary file, to be read in any order. Memory holds 16 bytes for each."""

    def __init__(self, records: Iterable[Record], folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._images = array("q")
        for record in records:
            self._images.append(int(record.images[0][:15], 16) if record.images else 0)
            size = self._file.write(AS_JSON.dump_json(record, exclude_defaults=True))
            self._offsets.append(self._offsets[-1] + size)
        self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> Record:
        start, end = self._offsets[row : row + 2]
        return AS_JSON.validate_json(os.pread(self._file.fileno(), end - start, start))

    def about_same_image(self, row: int) -> list[int]:
        """The other rows."""
        images, order = np.frombuffer(self._images, np.int64), self._order
        first, last = images.searchsorted([images[row], images[row] + 1], sorter=order)
        return [other for other in order[first:last].tolist() if other != row]

    @cached_property
    def _order(self) -> NDArray[np.int64]:
        return np.frombuffer(self._images, np.int64).argsort(kind="stable")


def selected(task: Task, records: Iterable[Record]) -> Iterator[Record]:
    """What `task.select` returns, one at a time."""
    return (chosen for record in records for chosen in task.select([record]))


def examples_in(records: Iterable[Record], tasks: Collection[str]) -> Iterator[tuple[Task, Record]]:
    """What each of the tasks selects, from one pass."""
    for record in records:
        for name in tasks:
            yield from ((TASKS[name], chosen) for chosen in TASKS[name].select([record]))


def wordings_in(records: Iterable[Record], tasks: Collection[str]) -> Iterator[Wording]:
    """All that a model reads as it learns the tasks."""
    for task, record in examples_in(records, tasks):
        yield from task.wordings(task.request(record))
