"""A delivery: the records in a user's files, with an account of what became of each."""

import csv
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any, Literal, get_args

from vlops.core.errors import RefusedError
from vlops.core.files import atomic, digest_of
from vlops.core.images import check_file_size
from vlops.core.progress import progress
from vlops.core.records import Record
from vlops.data.facts import Facts, measure
from vlops.data.fields import Fields, ProbablyFromOne, to_record
from vlops.data.fingerprints import erased_copies
from vlops.data.paths import ImageFolder, PhotoId, confused_names
from vlops.data.readers import MISSHAPEN, describe, find_sources, read_rows
from vlops.data.readers.folders import passed_over
from vlops.data.readers.source import Embedded, ReadOptions, Source
from vlops.data.regions import (
    ProbablyCorners,
    ProbablyExtents,
    could_be_corners,
    could_be_extents,
    place_regions,
)
from vlops.data.shards import StagedStore
from vlops.data.storage import to_plain
from vlops.data.values import printable, to_text

Status = Literal["rejected", "set aside", "corrected", "accepted", "already present"]
STATUSES: tuple[Status, ...] = get_args(Status)
IMAGES_AT_ONCE = 16
MAX_THREADS = 16


@dataclass(slots=True)
class Item:
    """One record of a file."""

    file: str
    place: str
    # Until its images are found, the record has their names in place of their digests.
    record: Record | None = None
    names: tuple[str, ...] = ()
    # The fields that place its regions, until that is done.
    shapes: Fields | None = None
    status: Status = "accepted"
    reason: str = ""
    # The kind of error that rejected it.
    fault: type[Exception] | None = None
    # Whether its id is the file's, and not made from its content.
    has_id: bool = False

    def mark(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason

    def reject(self, reason: str) -> None:
        self.mark("rejected", reason)

    def fail(self, error: Exception) -> None:
        self.fault = type(error)
        self.reject(describe(error))

    def reject_like(self, other: Item) -> None:
        self.reject(f"like {other.place}, where {other.reason}")

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"

    def as_row(self) -> Fields:
        """The record in the record format, naming its images as its file does."""
        row = to_plain(replace(self.record, images=self.names)) if self.record else {}
        return row | (self.shapes or ({"frame": "upright"} if "size" in row else {}))


@dataclass
class Delivery:
    store: StagedStore
    items: list[Item] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    image_files: set[str] = field(default_factory=set)
    # By digest, the names of the files that have those bytes.
    names: dict[str, list[str]] = field(default_factory=dict)

    def with_status(self, *statuses: Status) -> list[Item]:
        return [item for item in self.items if item.status in statuses]

    def usable(self) -> Iterator[tuple[Item, Record]]:
        bad = ("rejected", "set aside")
        return ((i, i.record) for i in self.items if i.record and i.status not in bad)

    def note(self, message: str) -> None:
        self.notes[message] += 1

    def counts(self) -> dict[str, int]:
        counted = Counter(item.status for item in self.items)
        return {status: counted[status] for status in STATUSES}

    def write_account(self, path: Path) -> None:
        """Every record and what became of it, problems first, for a spreadsheet."""
        with (
            atomic(path) as draft,
            draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(["status", "file", "place", "image", "text", "reason"])
            for item in sorted(self.items, key=lambda item: STATUSES.index(item.status)):
                text = (item.record.wording or "") if item.record else ""
                cells = (item.file, item.place, " | ".join(item.names), text, item.reason)
                writer.writerow([item.status, *map(_not_a_formula, cells)])


def read_delivery(
    paths: Sequence[Path], options: ReadOptions, store: StagedStore, scratch: Path
) -> Delivery:
    """Read and check every record. Images inside the files are unpacked into `scratch`."""
    delivery = Delivery(store)
    for source in find_sources(paths, options, delivery.notes):
        unpacked: dict[str, Path] = {}
        items = [_item(source, place, row, scratch, unpacked) for place, row in read_rows(source)]
        names = dict.fromkeys(name for item in items if item.record for name in item.names)
        folder = ImageFolder(source.home, options.images)
        _finish(items, _find_images(list(names), folder, unpacked, delivery), delivery)
        if not any(item.record and item.record.right_choice == 0 for item in items):
            _reject_alike(items, ProbablyFromOne, "choices")
        delivery.items += items
    for path in filter(Path.is_dir, paths):
        _reject_unread(path, delivery)
    if not delivery.items:
        raise RefusedError(f"There are no records in {', '.join(map(str, paths))}.")
    return delivery


def _reject_unread(folder: Path, delivery: Delivery) -> None:
    """Account for what lies in a folder beside the files that were read in its place."""
    rejected = delivery.with_status("rejected")
    named = {os.path.realpath(Path(i.file).parent / n) for i in rejected for n in i.names}
    for file, reason in passed_over(folder):
        if (path := os.path.realpath(file)) not in delivery.image_files and path not in named:
            delivery.items.append(Item(printable(folder), printable(file.relative_to(folder))))
            delivery.items[-1].reject(reason)


def _reject_alike(items: list[Item], fault: type[Exception], field: str) -> None:
    """Where a file is being misread, the records that happen to fit would be wrong unnoticed."""
    if suspect := next((item for item in items if item.fault is fault), None):
        for item in items:
            if item.status != "rejected" and getattr(item.record, field):
                item.reject_like(suspect)


def _item(source: Source, place: str, row: Any, scratch: Path, unpacked: dict[str, Path]) -> Item:
    item = Item(source.name, place)
    try:
        if isinstance(row, RefusedError):
            raise row
        names = (_name(image, scratch, unpacked) for image in row.get("images", ()))
        item.names = tuple(filter(None, names))
        item.record = to_record(row, item.names)
        item.has_id = bool(item.record.id)
        if row.get("regions") is not None:
            wanted = ("regions", "size", "frame", "box_format", "caption", "question", "text")
            item.shapes = {key: row[key] for key in wanted if row.get(key) is not None}
    except (RefusedError, *MISSHAPEN) as error:
        item.fail(error)
    return item


def _name(image: Any, scratch: Path, unpacked: dict[str, Path]) -> str | None:
    if isinstance(image, Embedded):
        file = scratch / hashlib.sha256(image.data).hexdigest()
        file.write_bytes(image.data)
        name = to_text(image.name) or file.name
        name = name if unpacked.get(name, file) == file else f"{name} ({file.name[:8]})"
        unpacked[name] = file
        return name
    return image if isinstance(image, PhotoId) else to_text(image)


def _find_images(
    names: list[str], folder: ImageFolder, unpacked: dict[str, Path], delivery: Delivery
) -> dict[str, str | RefusedError]:
    """For each name its digest, or why it has none. Only images never seen before are decoded."""
    store = delivery.store

    def look(name: str) -> tuple[str, Path, Facts | None] | RefusedError:
        try:
            path = unpacked.get(name) or folder.find(name)
            check_file_size(path.stat().st_size)
            digest = hashlib.sha256(data := path.read_bytes()).hexdigest()
            facts = None if digest in store else measure(data, _shown(name, path))
            if digest in store.tombstones or (facts and erased_copies(store.tombstones, facts)):
                raise RefusedError("this picture has been taken down, and may not come back")
            return digest, path, facts
        except (RefusedError, OSError) as error:
            return RefusedError(f"{name}: {error}")

    found: dict[str, str | RefusedError] = {}
    files: dict[str, Path] = {}
    batches = batched(names, IMAGES_AT_ONCE)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
    try:
        with progress("Checking images", len(names)) as advance:
            outcomes = (o for some in pool.map(lambda b: [*map(look, b)], batches) for o in some)
            for name, outcome in zip(names, outcomes, strict=True):
                advance()
                if isinstance(outcome, RefusedError):
                    found[name] = outcome
                    continue
                found[name], path, facts = outcome
                if name not in unpacked:
                    files[name] = path
                if str(path) not in delivery.image_files:
                    delivery.image_files.add(str(path))
                    delivery.names.setdefault(outcome[0], []).append(_shown(name, path))
                if facts:
                    store.stage(facts, path)
    finally:
        pool.shutdown(cancel_futures=True)
    return found | confused_names(files)


def _shown(name: str, path: Path) -> str:
    return path.name if isinstance(name, PhotoId) else name


def _finish(items: list[Item], found: dict[str, str | RefusedError], delivery: Delivery) -> None:
    """Put digests in place of names, regions on their pictures, and an id on every record."""
    drawn_on = {str(found[item.names[0]]) for item in items if item.shapes}
    pictures = delivery.store.facts_of(drawn_on).to_pylist() if drawn_on else []
    frames = {p["sha256"]: ((p["width"], p["height"]), p["orientation"]) for p in pictures}
    all_corners = all_extents = True
    for item in items:
        if not (record := item.record):
            continue
        try:
            changes: Fields = {"images": tuple(_digest(found[name]) for name in item.names)}
            if shapes := item.shapes:
                size, orientation = frames[changes["images"][0]]
                all_corners = all_corners and could_be_corners(shapes)
                all_extents = all_extents and could_be_extents(shapes, size, orientation)
                regions = place_regions(shapes, size, orientation, delivery.note)
                changes |= {"size": size, "regions": regions}
        except (RefusedError, *MISSHAPEN) as error:
            item.fail(error)
            continue
        if not record.id:
            changes["id"] = _content_id(to_plain(record) | changes)
        item.record, item.shapes = replace(record, **changes), None
    if all_corners:
        _reject_alike(items, ProbablyCorners, "regions")
    if all_extents:
        _reject_alike(items, ProbablyExtents, "regions")


def _digest(outcome: str | RefusedError) -> str:
    if isinstance(outcome, RefusedError):
        raise RefusedError(str(outcome))
    return outcome


def _content_id(fields: Fields) -> str:
    content = {k: v for k, v in fields.items() if k not in ("split", "tags", "group") and v != ()}
    if "regions" in content:
        # Like tags, attributes can be added to a record without making another of it.
        content["regions"] = [to_plain(replace(r, attributes=())) for r in content["regions"]]
    return digest_of(content)[:20]


def _not_a_formula(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
