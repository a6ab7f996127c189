"""Taking a photo down.

The tombstone goes into the ledger first. Each later step works from all the tombstones and from
what it finds stored, and writes the new before it erases the old. So a takedown can be stopped
anywhere, and any later one finishes it.
"""

import json
from collections.abc import Mapping, Set
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vlops.audit import remains
from vlops.audit.images import Trace, find_photo, recorded_datasets, trace_copies
from vlops.audit.places import Place, drafts, find_places
from vlops.audit.reproduction import reproductions
from vlops.core.errors import RefusedError
from vlops.core.files import digest_of, file_digest, read_json, require_space, write_json
from vlops.core.project import Project
from vlops.core.settings import parse_yaml
from vlops.data import shards, tracking
from vlops.data.datasets import Dataset
from vlops.data.holdings import splits_holding
from vlops.data.importing import import_folder, save_version
from vlops.data.sharing import NEWEST, share_data
from vlops.ledger.chain import Ledger
from vlops.ledger.takedowns import tombstones
from vlops.orchestration.leases import unfinished_jobs
from vlops.orchestration.registration import claim_remote
from vlops.search.index import open_index, parts_of

RECEIPT_FORMAT = 1
WEIGHTS = "the weights of the barred versions: only retraining takes a photo out of a model"
OUT_OF_REACH = (
    "the files that it was imported from, and reports that were saved elsewhere or by Kubeflow",
    "search indexes that were exported, and the databases that loaded them",
    "other clones: run `git pull` and this command in each",
    "backups, a bucket's earlier object versions, and other remotes",
    "its labels, which earlier dataset versions keep but no longer show",
    "its digest and the models' answers on it, in the evaluate stage's scores.parquet",
)


@dataclass(frozen=True)
class Takedown:
    """A plan, or with a `receipt` what was done."""

    trace: Trace
    # The versions that learnt from the photo. Those that are live stay so until they are replaced.
    barred: list[str]
    # The datasets that get a version without it: by their newest version, or once done the new one.
    datasets: list[str]
    # Files by address, and keys of the store, which go from both this machine and the remote.
    erased: list[str]
    out_of_reach: list[str]
    receipt: Path | None = None


@dataclass(frozen=True)
class _Work:
    datasets: list[Dataset]
    shards: list[Path]
    files: list[tuple[Place, str]]
    # The feature shards, and the digests whose rows they lose.
    features: list[str]
    owners: set[str]
    keys: list[str]
    searches: list[remains.SearchIndex]
    left: list[str]
    # The ledger's datasets that this checkout lacks.
    unsearched: list[str]

    @property
    def erased(self) -> list[str]:
        rows = (f"its embedding in {index.path}" for index in self.searches)
        return [*(path for _, path in self.files), *self.features, *self.keys, *rows]


def take_down(
    project: Project, file: Path | str, apply: bool = False, reason: str = ""
) -> Takedown:
    """Plan the erasure of a photo and its copies, and with `apply` carry it out for good."""
    ledger = Ledger.of(project)
    claim_remote(project, ledger)
    with ledger.exclusive("clean-up"), import_folder(project) as scratch:
        copies, marks = find_photo(project, file)
        trace = trace_copies(project, copies)
        every = marks | tombstones(ledger)
        work = _find_work(project, ledger, every)
        body = {"images": marks, "datasets": trace.datasets, "unsearched": work.unsearched}
        if apply and not _is_recorded(ledger, body):
            ledger.append("takedown", "", body | {"reason": reason})
        barred = [use.version for use in trace.versions if use.purpose == "training"]
        refs = [dataset.ref for dataset in work.datasets]
        left = [*work.left, *([WEIGHTS] if barred else []), *OUT_OF_REACH]
        plan = Takedown(trace, barred, refs, work.erased, left)
        if not apply:
            return plan
        done = replace(plan, datasets=_erase(project, work, every, scratch))
        return replace(done, receipt=_receipt(project, ledger, done))


def is_unfinished(ledger: Ledger) -> bool:
    """Whether a takedown has been begun since the last receipt."""
    takedown, receipt = (
        max((entry.number for entry in ledger.entries(kind)), default=0)
        for kind in ("takedown", "receipt")
    )
    return takedown > receipt


def _is_recorded(ledger: Ledger, new: dict[str, Any]) -> bool:
    return any(
        new["images"].keys() <= old["images"].keys()
        and new["datasets"].keys() <= old["datasets"].keys()
        and set(old.get("unsearched", ())) <= set(new["unsearched"])
        for old in (entry.body for entry in ledger.entries("takedown"))
    )


def _find_work(project: Project, ledger: Ledger, marks: Mapping[str, Any]) -> _Work:
    images = set(marks)
    local, remote = places = find_places(project)
    here, elsewhere = recorded_datasets(project, ledger)
    holding = [dataset for dataset in here if splits_holding(dataset, images)]
    newest = {entry.subject: entry.body["number"] for entry in ledger.entries("dataset")}
    left = [
        f"{job['model']}'s unfinished job, which may store features again: repeat this after it"
        for job in unfinished_jobs(project)
    ]
    left += [
        f"{dataset.ref}, which this checkout lacks: merge it with git and repeat. "
        "Versions that were trained on it are barred until then"
        for dataset in elsewhere
    ]

    files: list[tuple[Place, str]] = []
    known = {*shards.ImageStore(project).facts["sha256"].to_pylist(), *images}
    unpulled, erased = _unpulled_files(project, remote), tombstones(ledger)
    for file in remains.shard_files_with(project, places, images):
        # It may be the only home of the other images of a dataset that is on another branch.
        if elsewhere and not file.images <= known:
            left.append(f"{file.path}, which has images that this checkout lacks")
        elif file.path in unpulled and file.images.isdisjoint(erased):
            raise RefusedError(
                "Nothing was erased: another clone has stored the photo in "
                f"{unpulled[file.path]}, which this checkout lacks. Commit and push datasets/ "
                "there, run `git pull` here, and repeat."
            )
        else:
            files.append((file.place, file.path))
    unfinished = drafts(project.root / "datasets", local.dvc, project.state / "imports")
    unfinished += drafts(project.store.folder / "features", project.store.folder / "reports")
    # An import's report may show any picture that its files had, or a copy of one.
    others = [*unfinished, *project.state.glob("imports/*.html")]
    others += reproductions(project).glob("*") if holding else []
    searches = list(remains.search_indexes_with(project, marks))
    others += [part for index in searches if index.files is None for part in parts_of(index.path)]
    own_files = sorted({file for index in searches for file in index.files or ()})
    left += [f"{file}, which is in an indexed folder: delete it" for file in own_files]
    reports = {f"reports/{dataset.digest}" for dataset in holding}
    reports &= local.keys("reports", 2) | remote.keys("reports", 2)
    owners = remains.feature_owners(places, here, images)
    return _Work(
        datasets=[dataset for dataset in holding if dataset.number == newest[dataset.name]],
        shards=remains.shards_with(project, images),
        files=files + [(local, str(path)) for path in others],
        features=remains.features_with(places, owners),
        owners=owners,
        keys=[*sorted(reports), *remains.scores_with(project, images)],
        searches=[index for index in searches if index.files is not None],
        left=left,
        unsearched=[dataset.ref for dataset in elsewhere],
    )


def _unpulled_files(project: Project, remote: Place) -> dict[str, str]:
    """By their objects' addresses, the files of the newest shared data that this checkout lacks."""
    shared = f"{remote.store}/{NEWEST}"
    files = json.loads(remote.fs.cat_file(shared))["files"] if remote.fs.exists(shared) else {}
    return {
        remote.object_path(parse_yaml(text, name)["outs"][0]["md5"]): name.removesuffix(".dvc")
        for name, text in files.items()
        if name.endswith(".dvc") and not (project.root / name).exists()
    }


def _erase(project: Project, work: _Work, marks: Mapping[str, Any], scratch: Path) -> list[str]:
    """Do the work, and return the datasets that were published."""
    for search in work.searches:
        with open_index(search.path) as embeddings:
            embeddings.erase(marks)
    images, store = set(marks), shards.StagedStore(project)
    published = [
        save_version(project, old.name, old.records(), old, store, scratch).ref
        for old in work.datasets
    ]
    for index in work.shards:
        rest = [facts for facts in shards.read_facts(index) if facts.sha256 not in images]
        require_space(project.root, 2 * sum(facts.file_size for facts in rest), "The takedown")
        written = shards.write_shards(scratch, rest, store.read)
        tracking.install(project, dict.fromkeys(written, index.parent))
    for index in work.shards:
        tracking.pointer(index).unlink()
    for pointer in shards.shard_folder(project).glob("*.tar.dvc"):
        if not tracking.pointer(pointer.with_suffix("").with_suffix(".parquet")).exists():
            pointer.unlink()
    # Scheduled runs must not be handed older data than they have.
    if not work.unsearched:
        share_data(project)
    for place, path in work.files:
        place.remove(path)
    rewritten = {_keep_other_rows(project, key, work.owners) for key in work.features}
    for key in (*work.features, *work.keys):
        if key not in rewritten:
            project.store.remove(key)
    return published


def _keep_other_rows(project: Project, key: str, erased: Set[str]) -> str | None:
    """Store a feature shard again without those rows, and return its key if anything is left."""
    if not (shard := project.store.find(key)):
        return None
    try:
        owners, rows = read_json(shard / "images.json"), np.load(shard / "rows.npy", mmap_mode="r")
    except OSError, ValueError, EOFError:  # Its rows will be computed again.
        return None
    rest = [owner for owner in owners if owner not in erased]
    if not rest or len(rows) != len(owners):
        return None
    with project.store.writing(key := f"{key.rpartition('/')[0]}/{digest_of(rest)}") as draft:
        draft.mkdir()
        np.save(draft / "rows.npy", rows[[owner not in erased for owner in owners]])
        write_json(draft / "images.json", rest)
    return key


def _receipt(project: Project, ledger: Ledger, done: Takedown) -> Path:
    if is_unfinished(ledger) or done.erased:
        last = ledger.entries()[-1]
        facts = asdict(done) | {"format": RECEIPT_FORMAT, "head": last.head}
        del facts["receipt"]
        with project.store.writing(key := f"receipts/{last.number}.json") as draft:
            write_json(draft, facts)
        ledger.append("receipt", "", {"key": key, "digest": file_digest(project.store.fetch(key))})
    return project.store.fetch(ledger.entries("receipt")[-1].body["key"])
