"""Datasets: immutable, numbered sets of records.

`datasets/NAME/N.json` describes a version, and DVC holds the Parquet file that it names.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vlops.core.errors import UsageError, VlopsError, unknown
from vlops.core.files import read_json
from vlops.core.project import Project
from vlops.core.records import Record, Split
from vlops.core.settings import split_ref

FORMAT = 1


@dataclass(frozen=True)
class Dataset:
    project: Project
    name: str
    number: int
    # Covers the records, and through them the bytes of their images.
    digest: str
    file: str
    # The version that this one added to, unless it was the first or replaced it.
    parent: int | None
    # Records and images, in all and by split, and records by task.
    counts: dict[str, Any]

    @classmethod
    def described(cls, project: Project, name: str, number: int, format: int, **rest: Any) -> Self:
        """The version that a manifest, or its entry in the ledger, describes."""
        if format > FORMAT:
            raise VlopsError(f"{name}@{number} was stored by a newer vlops. Upgrade vlops.")
        return cls(project, name, number, **rest)

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.number}"

    @property
    def manifest(self) -> Path:
        return dataset_folder(self.project, self.name) / f"{self.number}.json"

    @property
    def path(self) -> Path:
        """The records' file, which may still have to be fetched."""
        return dataset_folder(self.project, self.name) / self.file

    @property
    def previous(self) -> Dataset | None:
        older = (d for d in reversed(versions(self.project, self.name)) if d.number < self.number)
        return next(older, None)

    def records(self, split: Split | None = None) -> list[Record]:
        """The records, in the order of their ids. For one split, the others are never held."""
        if split is None:
            return list(self._records)
        return [record for record in self.stream() if record.split == split]

    def images(self, split: Split | None = None) -> set[str]:
        records = self.stream("split")
        return {image for r in records if split in (None, r.split) for image in r.images}

    def stream(self, *fields: str) -> Iterator[Record]:
        """The records one at a time, without keeping them, and with only `fields` if given.

        Those of an image that has been taken down are left out.
        """
        # Slow to import, and opening must be quick.
        from vlops.data import storage, tracking
        from vlops.ledger.chain import Ledger
        from vlops.ledger.takedowns import tombstones

        tracking.fetch(self.project, [self.path])
        erased = set(tombstones(Ledger.of(self.project)))
        records = storage.read_records(self.path, fields and [*{*fields, "images"}])
        return (r for r in records if erased.isdisjoint(r.images)) if erased else records

    @cached_property
    def _records(self) -> list[Record]:
        return list(self.stream())


def open_dataset(project: Project, ref: str) -> Dataset:
    """The version `photos@3`, or the newest for `photos`."""
    name, number = split_ref(ref)
    if name not in (names := dataset_names(project)):
        raise UsageError(
            f"{unknown('dataset', name, names)} To add it: `vlops data add {name} FILE`."
        )
    numbers = version_numbers(project, name)
    number = numbers[-1] if number is None else number
    if number not in numbers:
        raise UsageError(f"There is no {ref}. The newest is {name}@{numbers[-1]}.")
    manifest = read_json(dataset_folder(project, name) / f"{number}.json")
    return Dataset.described(project, name, number, **manifest)


def dataset_names(project: Project) -> list[str]:
    folders = (project.root / "datasets").glob("[a-z0-9]*")
    return sorted(folder.name for folder in folders if version_numbers(project, folder.name))


def versions(project: Project, name: str) -> list[Dataset]:
    """Every version of a dataset, oldest first."""
    return [open_dataset(project, f"{name}@{n}") for n in version_numbers(project, name)]


def version_numbers(project: Project, name: str) -> list[int]:
    manifests = dataset_folder(project, name).glob("*.json")
    return sorted(int(path.stem) for path in manifests if path.stem.isdecimal())


def dataset_folder(project: Project, name: str) -> Path:
    return project.root / "datasets" / name
