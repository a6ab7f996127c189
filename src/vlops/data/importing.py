"""From a user's files to a version of a dataset."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from dataclasses import replace as changed
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from vlops.core.errors import RefusedError
from vlops.core.files import PARTIAL_PREFIX, digest_of, require_space, write_json
from vlops.core.images import check_file_size
from vlops.core.progress import progress
from vlops.core.project import Project
from vlops.core.records import SPLITS, Record
from vlops.core.settings import check_name
from vlops.data import datasets, shards, storage, tracking
from vlops.data.copies import find_copies
from vlops.data.datasets import Dataset, open_dataset
from vlops.data.facts import Facts, measure
from vlops.data.fields import to_record
from vlops.data.readers import read_rows
from vlops.data.splits import History, assign_splits
from vlops.ledger.chain import Ledger


@dataclass
class Delivery:
    """The records of a file, and the images among them that the project has not seen."""

    records: list[Record] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    new_images: dict[str, Facts] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Added:
    dataset: Dataset
    accepted: int
    already_present: int
    rejected: list[str]


def read_delivery(
    file: Path, images: Path | None, format: str | None, store: shards.ImageStore
) -> Delivery:
    delivery, drafts = Delivery(), []
    for place, row in read_rows(file, format):
        try:
            drafts.append((place, to_record(row)))
        except RefusedError as error:
            delivery.rejected.append(f"{file}, {place}: {error}")
    stored = set(store.facts["sha256"].to_pylist())
    folder = images or file.parent

    def look(name: str) -> str | RefusedError:
        path = Path(os.path.normpath(folder.absolute() / name.replace("\\", "/")))
        try:
            if not path.is_relative_to(os.path.abspath(folder)):  # noqa: PTH100
                raise RefusedError(f"outside {folder}")
            if not path.is_file() and not (path := folder / "images" / path.name).is_file():
                raise RefusedError(f"no such file in {folder}")
            check_file_size(path.stat().st_size)
            digest = hashlib.sha256(data := path.read_bytes()).hexdigest()
            if digest not in stored:
                delivery.new_images[digest] = measure(data, name)
        except RefusedError as error:
            return RefusedError(f"{name}: {error}")
        delivery.paths[digest] = path
        return digest

    names = list(dict.fromkeys(name for _, draft in drafts for name in draft.images))
    found = {}
    with progress("Checking images", len(names)) as advance, ThreadPoolExecutor(2) as pool:
        for name, outcome in zip(names, pool.map(look, names), strict=True):
            found[name] = outcome
            advance()
    for place, draft in drafts:
        if errors := [found[n] for n in draft.images if isinstance(found[n], RefusedError)]:
            delivery.rejected.append(f"{file}, {place}: {errors[0]}")
            continue
        record = changed(draft, images=tuple(str(found[name]) for name in draft.images))
        content = [record.images, record.caption, record.question, record.answers]
        delivery.records.append(changed(record, id=record.id or digest_of(content)[:20]))
    return delivery


def add_dataset(
    project: Project,
    name: str,
    file: Path | str,
    images: Path | str | None = None,
    format: str | None = None,
    replace: bool = False,
    skip_rejected: bool = False,
    repair_splits: bool = False,
) -> Added:
    """Add a file's records to a dataset. A version is made only if something changes."""
    check_name("dataset", name)
    ledger = Ledger.of(project)
    with FileLock(project.state / "data.lock"):
        store = shards.ImageStore(project)
        delivery = read_delivery(Path(file), Path(images) if images else None, format, store)
        if (delivery.rejected and not skip_rejected) or not delivery.records:
            raise RefusedError(
                f"Nothing was imported: {len(delivery.rejected)} records were rejected.\n  "
                + "\n  ".join(delivery.rejected[:10])
                + "\nCorrect them, or import the rest with --skip-rejected."
            )
        used = {image for record in delivery.records for image in record.images}
        new = [delivery.new_images[image] for image in sorted(used & set(delivery.new_images))]
        columns = ["sha256", "phash", "brightness"]
        fresh = shards.facts_table(new, columns)
        pairs = find_copies(
            pa.concat_tables([fresh, store.facts_of(used).select(columns)]),
            pa.concat_tables([fresh, store.facts.select(columns)]),
            lambda some: shards.stack_thumbnails(
                delivery.new_images[image].thumbnail
                if image in delivery.new_images
                else store.thumbnails([image]).tobytes()
                for image in some
            ),
        )
        history = History.of(project, name if replace else None)
        assignment = assign_splits(delivery.records, pairs, history)
        if assignment.leaks and not repair_splits:
            examples = (
                ", ".join(f"{delivery.paths.get(t, t)} in {s}" for t, s, _ in leak.places)
                for leak in assignment.leaks[:10]
            )
            raise RefusedError(
                "The file's splits leak:\n  "
                + "\n  ".join(examples)
                + "\nKeep each photo and its copies in one split with --repair-splits."
            )
        older = datasets.versions(project, name)[-1:]
        kept = {r.id: r for dataset in older if not replace for r in dataset.stream()}
        accepted = 0
        for record, split in zip(delivery.records, assignment.splits, strict=True):
            if split and kept.get(record.id) != (record := changed(record, split=split)):
                kept[record.id], accepted = record, accepted + 1
        records = [kept[key] for key in sorted(kept)]
        digest = storage.records_digest(records)
        if not older or older[0].digest != digest:
            parent = older[0].number if older and not replace else None
            manifest = {"format": datasets.FORMAT, "digest": digest, "parent": parent}
            manifest |= {"file": f"records-{digest[:16]}.parquet"}
            _store(project, name, manifest, records, new, delivery.paths, ledger)
    present = len(delivery.records) - accepted
    return Added(open_dataset(project, name), accepted, present, delivery.rejected)


def count(records: Sequence[Record]) -> dict[str, Any]:
    def sizes(some: Sequence[Record]) -> dict[str, int]:
        return {"records": len(some), "images": len({i for record in some for i in record.images})}

    return sizes(records) | {s: sizes([r for r in records if r.split == s]) for s in SPLITS}


def _store(
    project: Project,
    name: str,
    manifest: dict[str, Any],
    records: Sequence[Record],
    images: Sequence[Facts],
    paths: dict[str, Path],
    ledger: Ledger,
) -> None:
    require_space(project.root, 2 * sum(facts.file_size for facts in images), "The import")
    folder = datasets.dataset_folder(project, name)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=project.state) as scratch:
        files = shards.write_shards(Path(scratch), images, lambda i: paths[i].read_bytes())
        homes = dict.fromkeys(files, shards.shard_folder(project))
        homes[Path(scratch, manifest["file"])] = folder
        storage.write_records(Path(scratch, manifest["file"]), records)
        tracking.track(project, list(homes))
        for file, home in homes.items():
            home.mkdir(parents=True, exist_ok=True)
            for part in (file, tracking.pointer(file)):
                part.replace(home / part.name)
    (folder.parent / ".gitignore").write_text("*.parquet\n*.tar\n")
    number = max(datasets.version_numbers(project, name), default=0) + 1
    manifest = manifest | {"counts": count(records)}
    with ledger.locked():
        ledger.append("dataset", name, {"number": number, **manifest})
        write_json(folder / f"{number}.json", manifest)
