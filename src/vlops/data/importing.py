"""From a user's files to a version of a dataset."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from vlops.core.errors import RefusedError
from vlops.core.files import require_space, write_json
from vlops.core.project import Project
from vlops.core.records import Record
from vlops.core.settings import check_name
from vlops.data import datasets, shards, storage, tracking
from vlops.data.copies import find_copies
from vlops.data.datasets import Dataset
from vlops.data.delivery import Delivery, read_delivery
from vlops.data.holdings import index_file
from vlops.data.kinds import count
from vlops.data.merging import Merged, merge
from vlops.data.readers.source import ReadOptions
from vlops.data.sharing import share_data
from vlops.data.splits import History
from vlops.ledger.chain import Ledger

Files = Path | str | Sequence[Path | str]
EXAMPLES = 10


@dataclass(frozen=True)
class Review:
    """What some files hold, and what adding them does."""

    delivery: Delivery
    merged: Merged
    # Of the resulting records, as in `Dataset.counts`.
    counts: dict[str, Any]
    # What the contracts found, if they were run.
    checks: list[dict[str, Any]]

    def problems(self, skip_rejected: bool = False, repair_splits: bool = False) -> str:
        """Why the files cannot be imported as they are, with the remedies."""
        rejected, parts = self.delivery.with_status("rejected"), []
        some_are_good = any(self.delivery.usable())
        if rejected and not (skip_rejected and some_are_good):
            remedy = ", or import the rest with --skip-rejected" if some_are_good else ""
            title = f"{len(rejected):,} of {len(self.delivery.items):,} records were rejected"
            lines = [f"{item.where}: {item.reason}" for item in rejected]
            parts.append(f"{_listing(title, lines)}Correct them{remedy}.")
        if self.merged.leaks and not repair_splits:
            title = f"The splits leak: {len(self.merged.leaks):,} photos or groups are in several"
            lines = [text for text, _ in self.merged.leaks]
            parts.append(f"{_listing(title, lines)}To keep each in one split, add --repair-splits.")
        return "\n".join(parts)


@dataclass(frozen=True)
class Added(Review):
    dataset: Dataset


def check_data(
    file: Files,
    project: Project | None = None,
    *,
    make_val: bool = False,
    report: Path | None = None,
    run_contracts: bool = True,
    **reading: Any,
) -> Review:
    """Review files and store nothing. A project adds its own contracts and its settled splits.

    `reading` takes the fields of `ReadOptions`.
    """
    with tempfile.TemporaryDirectory() as scratch:
        store = shards.StagedStore(project)
        delivery = read_delivery(_paths(file), ReadOptions(**reading), store, Path(scratch))
        merged = merge(delivery, None, History.of(project) if project else History(), make_val)
        checks = _inspect(project, delivery, merged, None, report) if run_contracts else []
        return Review(delivery, merged, count(merged.records), checks)


def add_dataset(
    project: Project,
    name: str,
    file: Files,
    images: Path | str | None = None,
    format: str | None = None,
    replace: bool = False,
    skip_rejected: bool = False,
    repair_splits: bool = False,
    *,
    make_val: bool = False,
    report: Path | None = None,
    account: Path | None = None,
    **reading: Any,
) -> Added:
    """Add files' records to a dataset. A version is made only if something changes.

    With `report`, the contracts are run and shown there. `account` is a CSV of every record's
    fate. Both are written even if the import is refused.
    """
    check_name("dataset", name)
    options = ReadOptions(images=Path(images) if images else None, format=format, **reading)
    with import_folder(project) as scratch:
        previous = next(reversed(datasets.versions(project, name)), None)
        base = None if replace else previous
        delivery = read_delivery(_paths(file), options, shards.StagedStore(project), scratch)
        merged = merge(delivery, base, History.of(project, name if replace else None), make_val)
        if account:
            delivery.write_account(account)
        checks = _inspect(project, delivery, merged, previous, report) if report else []
        review = Review(delivery, merged, count(merged.records), checks)
        problems = review.problems(skip_rejected, repair_splits)
        if problems or not merged.records:
            details = "".join(f"\nSee {path}" for path in (account, report) if path)
            raise RefusedError(f"Nothing was imported. {problems or 'No record is left.'}{details}")
        dataset = save_version(project, name, merged.records, base, delivery.store, scratch)
        share_data(project)
    return Added(**vars(review), dataset=dataset)


def save_version(
    project: Project,
    name: str,
    records: Sequence[Record],
    parent: Dataset | None,
    store: shards.StagedStore,
    scratch: Path,
) -> Dataset:
    """Make these records the dataset's newest version, unless they already are."""
    digest = storage.records_digest(records)
    if digest not in (newest.digest for newest in datasets.versions(project, name)[-1:]):
        manifest = {
            "format": datasets.FORMAT,
            "digest": digest,
            "file": f"records-{digest[:16]}.parquet",
            "parent": parent.number if parent else None,
            "counts": count(records),
        }
        _store_files(project, name, manifest, records, store, scratch)
        _publish(project, name, manifest)
    dataset = datasets.open_dataset(project, name)
    index_file(dataset)  # Now, so that the first audit need not wait for it.
    return dataset


def _inspect(
    project: Project | None,
    delivery: Delivery,
    merged: Merged,
    previous: Dataset | None,
    report: Path | None,
) -> list[dict[str, Any]]:
    # These import pandas, which is slow.
    from vlops.data.contracts import run_contracts
    from vlops.data.report import write_report
    from vlops.data.tables import Subject

    store, delivered = delivery.store, {i for _, record in delivery.usable() for i in record.images}
    older = store.facts_of({i for record in merged.records for i in record.images} - delivered)
    copies = merged.copies + find_copies(older, older, store.thumbnails)
    subject = Subject(merged.records, store, copies, previous, delivery.names)
    findings = run_contracts(project, subject)
    if report:
        title = ", ".join(list(dict.fromkeys(item.file for item in delivery.items))[:3])
        write_report(report, title, subject, findings, delivery, merged.leaks)
    return [finding.summary() for finding in findings]


@contextmanager
def import_folder(project: Project) -> Iterator[Path]:
    """A folder for one import at a time, cleared of what a killed one left."""
    folder = project.state / "import"
    with FileLock(project.state / "import.lock"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _store_files(
    project: Project,
    name: str,
    manifest: dict[str, Any],
    records: Sequence[Record],
    store: shards.StagedStore,
    scratch: Path,
) -> None:
    """Write and upload everything in `scratch`, and only then move it to `datasets/`."""
    new = store.staged({image for record in records for image in record.images})
    # One copy is for DVC's cache, and one for a remote that may be a folder on this disk.
    require_space(project.root, 2 * sum(facts.file_size for facts in new), "The import")
    folder, images = datasets.dataset_folder(project, name), shards.shard_folder(project)
    homes = dict.fromkeys(shards.write_shards(scratch, new, store.read), images)
    homes[scratch / manifest["file"]] = folder
    storage.write_records(scratch / manifest["file"], records)
    tracking.install(project, homes)
    if not (ignored := folder.parent / ".gitignore").exists():
        ignored.write_text("*.parquet\n*.tar\n")


def _publish(project: Project, name: str, manifest: dict[str, Any]) -> None:
    """The manifest makes the version, and it stays only if the ledger has it too."""
    ledger, path = Ledger.of(project), None
    try:
        with ledger.locked():
            # A number that a colleague or another branch has used is never used again.
            taken = [entry.body["number"] for entry in ledger.entries("dataset", name)]
            number = max([0, *taken, *datasets.version_numbers(project, name)]) + 1
            ledger.append("dataset", name, {"number": number, **manifest})
            path = datasets.dataset_folder(project, name) / f"{number}.json"
            write_json(path, manifest)
    except BaseException:
        if path:
            path.unlink(missing_ok=True)
        raise


def _paths(files: Files) -> list[Path]:
    return [Path(file) for file in ([files] if isinstance(files, Path | str) else files)]


def _listing(title: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - EXAMPLES:,} more"] if len(lines) > EXAMPLES else []
    return f"{title}:\n" + "".join(f"  {line}\n" for line in [*lines[:EXAMPLES], *more])
