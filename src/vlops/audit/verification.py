"""Checking the ledger, the data and the replicas. Nothing is repaired."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow.parquet as pq

from vlops.audit import remains
from vlops.audit.images import recorded_datasets
from vlops.audit.objects import Finding, Problem, check_objects, check_store
from vlops.audit.places import Place, find_places
from vlops.audit.takedown import is_unfinished
from vlops.core.errors import UsageError, VlopsError
from vlops.core.files import read_json
from vlops.core.project import Project
from vlops.data import holdings, shards, storage, tracking
from vlops.data.datasets import Dataset, dataset_folder, dataset_names, version_numbers
from vlops.ledger.chain import Entry, Ledger
from vlops.ledger.takedowns import tombstones, unsearched
from vlops.ledger.versions import find_version
from vlops.orchestration.registration import OWNER
from vlops.release.environments import find_deployment
from vlops.release.repository import Repository
from vlops.release.rollout import serves
from vlops.release.state import read_states

FROM_GIT = "Restore it with git."


@dataclass(frozen=True)
class Verification:
    # The newest entry, as NUMBER:DIGEST. It seals all before it.
    head: str
    problems: list[Problem]
    # What is not there and does no harm, since it is fetched, computed or started when needed.
    absent: list[str]


def verify(project: Project, head: str | None = None) -> Verification:
    """`head` is that of an earlier verification, which the ledger must still hold."""
    ledger = Ledger.of(project)
    entries = ledger.entries()
    found: list[Finding] = [*_check_chain(entries, head)]
    # All else is judged by the ledger, so it is not judged by a broken one.
    if not found:
        places = find_places(project)
        found += [*_check_owner(ledger, places[1]), *check_store(ledger, *places)]
        found += (objects := [*check_objects(project, *places)])
        if not any(isinstance(one, Problem) for one in objects):
            found += [*_check_datasets(project, ledger), *_check_erased(project, ledger, places)]
            found += _check_images(project, places[1])
        found += _check_replicas(project, ledger)
    return Verification(
        head=entries[-1].head if entries else "",
        problems=[one for one in found if isinstance(one, Problem)],
        absent=[one for one in found if isinstance(one, str)],
    )


def _check_chain(entries: Sequence[Entry], head: str | None) -> Iterator[Problem]:
    restore = "Restore the ledger from a backup."
    if not entries:
        yield Problem("the ledger", f"It has been emptied. {restore}")
    number, digest = 0, ""
    for entry in entries:
        what = f"ledger entry {entry.number}"
        if entry != entry.sealed():
            yield Problem(what, f"It has been edited or moved. {restore}")
        elif (entry.number, entry.previous) != (number + 1, digest):
            yield Problem(what, f"The entry before it has been removed or replaced. {restore}")
        number, digest = entry.number, entry.digest
    if head is None:
        return
    if not re.fullmatch(r"\d+:[0-9a-f]{64}", head := head.strip()):
        raise UsageError(f"{head!r} is not a head. Give the NUMBER:DIGEST that `verify` printed.")
    if head not in (entry.head for entry in entries):
        yield Problem("the ledger", f"It lacks {head}, so it was cut short or rewritten. {restore}")


def _check_owner(ledger: Ledger, remote: Place) -> Iterator[Problem]:
    path = f"{remote.store}/{OWNER}"
    if not remote.fs.exists(path):
        if ledger.entries("version"):
            yield Problem(path, f"It is missing. It should hold {ledger.id}.")
    elif remote.fs.cat_file(path) != ledger.id.encode():
        yield Problem(path, "It names another ledger. Check $VLOPS_LEDGER and the DVC remote.")


def _check_datasets(project: Project, ledger: Ledger) -> Iterator[Problem]:
    here, elsewhere = recorded_datasets(project, ledger)
    for dataset in elsewhere:
        yield Problem(str(dataset.manifest), "It is in the ledger only. Pull or merge it with git.")
    recorded = {dataset.ref for dataset in here}
    for name in dataset_names(project):
        for number in version_numbers(project, name):
            if f"{name}@{number}" not in recorded:
                path = dataset_folder(project, name) / f"{number}.json"
                yield Problem(str(path), "It is not in the ledger. Check $VLOPS_LEDGER.")
    for index in shards.shard_indexes(project):
        if not (pointer := tracking.pointer(index.with_suffix(".tar"))).exists():
            yield Problem(str(pointer), f"It is missing. {FROM_GIT}")
    known = {*shards.ImageStore(project).facts["sha256"].to_pylist(), *tombstones(ledger)}
    for dataset in here:
        yield from _check_dataset(dataset, known)


def _check_dataset(dataset: Dataset, known: set[str]) -> Iterator[Problem]:
    try:
        values = read_json(dataset.manifest)
        stated = Dataset.described(dataset.project, dataset.name, dataset.number, **values)
    except ValueError, TypeError:
        stated = None
    if stated != dataset:
        yield Problem(str(dataset.manifest), f"It differs from the ledger. {FROM_GIT}")
    if not (pointer := tracking.pointer(dataset.path)).exists():
        yield Problem(str(pointer), f"It is missing. {FROM_GIT}")
        return
    tracking.fetch(dataset.project, [dataset.path])
    if storage.records_digest(storage.read_records(dataset.path)) != dataset.digest:
        yield Problem(str(pointer), f"It names other records than {dataset.ref}'s. {FROM_GIT}")
        return
    records = storage.read_records(dataset.path, ["id", "images"])
    if lost := {image for record in records for image in record.images} - known:
        fault = f"{len(lost):,} of its images are in no shard, such as {min(lost)}."
        yield Problem(dataset.ref, f"{fault} Restore datasets/_images with git.")
    if not holdings.index_is_right(dataset):
        yield Problem(str(holdings.index_path(dataset)), "It has been altered. Delete it.")


def _check_images(project: Project, remote: Place) -> Iterator[Problem]:
    """A pointer could be forged along with its archive, but the datasets' digests cannot."""
    for index in shards.shard_indexes(project):
        if not (pointer := tracking.pointer(archive := index.with_suffix(".tar"))).exists():
            continue
        rows = pq.ParquetFile(index).read(["sha256", "offset", "file_size"]).to_pylist()
        with remote.fs.open(remote.object_path(tracking.tracked_md5(archive)), "rb") as file:
            for row in rows:
                file.seek(row["offset"])
                if hashlib.sha256(file.read(row["file_size"])).hexdigest() != row["sha256"]:
                    fault = f"It names an archive in which {row['sha256']} has been altered."
                    yield Problem(str(pointer), f"{fault} {FROM_GIT}")


def _check_erased(project: Project, ledger: Ledger, places: Sequence[Place]) -> Iterator[Problem]:
    if not (erased := set(marks := tombstones(ledger))):
        return
    finish = f"Run `vlops takedown {min(erased)} --apply`."
    if is_unfinished(ledger):
        yield Problem("a takedown", f"It was not finished. {finish}")
    here, _ = recorded_datasets(project, ledger)
    for entry in ledger.entries("takedown"):
        repeat = f"Run `vlops takedown {min(entry.body['images'])} --apply`."
        for ref in sorted(unsearched(ledger, entry) & {dataset.ref for dataset in here}):
            yield Problem(ref, f"It was not searched for a photo that was taken down. {repeat}")
    files = [file.path for file in remains.shard_files_with(project, places, erased)]
    files += [str(index.path) for index in remains.search_indexes_with(project, marks)]
    readable = [dataset for dataset in here if tracking.pointer(dataset.path).exists()]
    files += remains.features_with(places, remains.feature_owners(places, readable, erased))
    for what in files:
        yield Problem(what, f"It holds a photo that was taken down. {finish}")


def _check_replicas(project: Project, ledger: Ledger) -> Iterator[Finding]:
    for name in sorted({entry.body["environment"] for entry in ledger.entries("release")}):
        try:
            yield from _check_environment(project, ledger, name)
        except (VlopsError, OSError) as error:
            yield Problem(name, f"It could not be checked. {error}")


def _check_environment(project: Project, ledger: Ledger, name: str) -> Iterator[Finding]:
    deployment, states = find_deployment(project, name), read_states(ledger, name)
    repository = Repository(deployment.repository)
    for ref in (f"{model}@{n}" for model, state in states.items() for n in state.served):
        version = find_version(ledger, ref)
        if files := repository.altered_files(version.model, version.number, version.bundle):
            fault = f"{', '.join(files)} in {repository.address} is not as registered."
            yield Problem(f"{ref} in {name}", f"{fault} Delete its folder, and promote it again.")
    if not (replicas := deployment.clients()):
        yield f"{name}'s Triton"
    for replica in replicas:
        what = f"{replica.address} in {name}"
        if not replica.is_up():
            yield Problem(what, "It cannot be reached. Restart it.")
            continue
        for model, state in states.items():
            if not serves(replica, ledger, model, state):
                yield Problem(what, f"It does not serve {model} as recorded. Run `vlops status`.")
