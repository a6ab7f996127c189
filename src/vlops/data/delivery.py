"""A delivery: the records in a user's files, with an account of what became of each."""

import csv
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from vlops.core.errors import RefusedError
from vlops.core.files import atomic, digest_of
from vlops.core.images import check_file_size
from vlops.core.progress import progress
from vlops.core.records import Record
from vlops.data.facts import Facts, measure
from vlops.data.fields import Fields, to_record
from vlops.data.paths import ImageFolder, PhotoId
from vlops.data.readers import MISSHAPEN, describe, find_sources, read_rows
from vlops.data.readers.source import Embedded, ReadOptions, Source
from vlops.data.regions import ProbablyCorners, place_regions, raw_box
from vlops.data.shards import StagedStore
from vlops.data.storage import to_plain
from vlops.data.values import to_text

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

    def mark(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason

    def reject(self, reason: str) -> None:
        self.mark("rejected", reason)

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
        with atomic(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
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
        delivery.items += items
    if not delivery.items:
        raise RefusedError(f"There are no records in {', '.join(map(str, paths))}.")
    return delivery


def _item(source: Source, place: str, row: Any, scratch: Path, unpacked: dict[str, Path]) -> Item:
    item = Item(source.name, place)
    try:
        if isinstance(row, RefusedError):
            raise row
        names = (_name(image, scratch, unpacked) for image in row.get("images", ()))
        item.names = tuple(filter(None, names))
        item.record = to_record(row, item.names)
        if row.get("regions") is not None:
            wanted = ("regions", "size", "frame", "box_format", "caption", "question", "text")
            item.shapes = {key: row[key] for key in wanted if row.get(key) is not None}
    except (RefusedError, *MISSHAPEN) as error:
        item.reject(describe(error))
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
            return digest, path, None if digest in store else measure(data, _shown(name, path))
        except (RefusedError, OSError) as error:
            return RefusedError(f"{name}: {error}")

    found: dict[str, str | RefusedError] = {}
    batches = [names[n : n + IMAGES_AT_ONCE] for n in range(0, len(names), IMAGES_AT_ONCE)]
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
                if str(path) not in delivery.image_files:
                    delivery.image_files.add(str(path))
                    delivery.names.setdefault(outcome[0], []).append(_shown(name, path))
                if facts:
                    store.stage(facts, path)
    finally:
        pool.shutdown(cancel_futures=True)
    return found


def _shown(name: str, path: Path) -> str:
    return path.name if isinstance(name, PhotoId) else name


def _finish(items: list[Item], found: dict[str, str | RefusedError], delivery: Delivery) -> None:
    """Put digests in place of names, regions on their pictures, and an id on every record."""
    drawn_on = {str(found[item.names[0]]) for item in items if item.shapes}
    pictures = delivery.store.facts_of(drawn_on).to_pylist() if drawn_on else []
    frames = {p["sha256"]: ((p["width"], p["height"]), p["orientation"]) for p in pictures}
    suspects, could_be_corners = [], True
    for item in items:
        if not (record := item.record):
            continue
        try:
            changes: Fields = {"images": tuple(_digest(found[name]) for name in item.names)}
            if shapes := item.shapes:
                boxes = (raw_box(region, shapes)[0] for region in shapes["regions"])
                could_be_corners &= all(box[0] < box[2] and box[1] < box[3] for box in boxes)
                size, orientation = frames[changes["images"][0]]
                regions = place_regions(shapes, size, orientation, delivery.note)
                changes |= {"size": size, "regions": regions}
        except (RefusedError, *MISSHAPEN) as error:
            item.reject(describe(error))
            if isinstance(error, ProbablyCorners):
                suspects.append(item)
            continue
        if not record.id:
            changes["id"] = _content_id(to_plain(record) | changes)
        item.record, item.shapes = replace(record, **changes), None
    if suspects and could_be_corners:
        # The boxes that happen to fit either way would be wrong without anyone noticing.
        for item in items:
            if item.record and item.record.regions:
                item.reject(f"like {suspects[0].place}, where {suspects[0].reason}")


def _digest(outcome: str | RefusedError) -> str:
    if isinstance(outcome, RefusedError):
        raise RefusedError(str(outcome))
    return outcome


def _content_id(fields: Fields) -> str:
    content = {k: v for k, v in fields.items() if k not in ("split", "tags", "group") and v != ()}
    if "regions" in content:
        content["regions"] = [to_plain(region) for region in content["regions"]]
    return digest_of(content)[:20]


def _not_a_formula(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
