"""From a photo to the datasets, versions and environments that it reached."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from vlops.audit.history import Period, served_periods
from vlops.audit.lineage import pretrained
from vlops.core.errors import RefusedError
from vlops.core.images import check_file_size
from vlops.core.project import Project
from vlops.core.records import Record, Split
from vlops.data import storage, tracking
from vlops.data.datasets import Dataset
from vlops.data.facts import Facts, measure
from vlops.data.fingerprints import erased_copies, fingerprint
from vlops.data.holdings import splits_holding
from vlops.data.shards import ImageStore, read_facts, shard_indexes
from vlops.ledger.chain import Ledger
from vlops.ledger.takedowns import tombstones, unsearched
from vlops.ledger.versions import Version


@dataclass(frozen=True)
class Copy:
    sha256: str
    # Whether it is the very file that was asked about.
    exact: bool
    # The file's name when it was imported. None once it has been erased.
    name: str | None


@dataclass(frozen=True)
class Use:
    version: str
    purpose: Literal["training", "evaluation"]
    datasets: list[str]
    # The nearest ancestor that was trained on the photo, if the version itself was not.
    through: str | None
    served: list[Period]


@dataclass(frozen=True)
class Trace:
    copies: list[Copy]
    # Each dataset version that has a copy, and in which splits.
    datasets: dict[str, list[Split]]
    versions: list[Use]
    # What this answer does not cover.
    unknown: list[str]


def trace_image(project: Project, file: Path | str) -> Trace:
    """`file` is an image file, or the SHA-256 of one that the project has or had."""
    return trace_copies(project, find_photo(project, file)[0])


def find_photo(project: Project, file: Path | str) -> tuple[list[Copy], dict[str, Any]]:
    """The photo's copies, and by digest the fingerprints of those and of the file itself."""
    store, ledger = ImageStore(project), Ledger.of(project)
    if (digest := str(file)) in (erased := tombstones(ledger)):
        own, gone, alike = erased[digest], [digest], []
    else:
        sought = _measure(store, file)
        digest, own = sought.sha256, fingerprint(sought)
        gone, alike = erased_copies(erased, sought), list(store.alike(sought))
    marks: dict[str, Any] = {}
    unseen: set[str] = set()
    for entry in ledger.entries("takedown"):
        if entry.body["images"].keys() & gone:
            marks |= entry.body["images"]
            unseen |= unsearched(ledger, entry)
    alike += _merged_copies(project, ledger, marks, unseen) if unseen else []
    stored = {facts.sha256: facts for facts in alike}
    marks |= {image: fingerprint(facts) for image, facts in stored.items()}
    copies = [
        Copy(image, image == digest, stored[image].name if image in stored else None)
        for image in sorted(marks)
    ]
    return copies, marks | {digest: own}


def trace_copies(project: Project, copies: list[Copy]) -> Trace:
    ledger, images = Ledger.of(project), [copy.sha256 for copy in copies]
    here, elsewhere = recorded_datasets(project, ledger)
    held = {dataset.ref: splits for dataset in here if (splits := splits_holding(dataset, images))}
    versions = [_outline(Version.from_entry(entry)) for entry in ledger.entries("version")]
    unknown = ["crops, mirror images and recoloured copies, which are not recognised"]
    if public := sorted({name for version in versions for name in pretrained(version)}):
        unknown.append(f"whether it was in the training data of {', '.join(public)}")
    if elsewhere:
        refs = ", ".join(dataset.ref for dataset in elsewhere)
        unknown.append(f"whether it is in {refs}, which this checkout lacks: merge them with git")
    return Trace(copies, held, list(_uses(ledger, versions, held)), unknown)


def recorded_datasets(project: Project, ledger: Ledger) -> tuple[list[Dataset], list[Dataset]]:
    """The ledger's datasets, oldest first: those in this checkout, and those that are not."""
    here: list[Dataset] = []
    elsewhere: list[Dataset] = []
    for entry in ledger.entries("dataset"):
        dataset = Dataset.described(project, entry.subject, **entry.body)
        (here if dataset.manifest.exists() else elsewhere).append(dataset)
    return here, elsewhere


def stored_records(dataset: Dataset) -> Iterator[Record]:
    """A dataset's records, with those that a takedown hides."""
    tracking.fetch(dataset.project, [dataset.path])
    return storage.read_records(dataset.path)


def _merged_copies(
    project: Project, ledger: Ledger, marks: dict[str, Any], refs: set[str]
) -> list[Facts]:
    """Copies of erased images in datasets that their takedown could not search.

    The rest are left alone, or each repeat would spread to the look-alikes of look-alikes.
    """
    here, _ = recorded_datasets(project, ledger)
    images = {image for dataset in here if dataset.ref in refs for image in dataset.images()}
    tracking.fetch(project, indexes := shard_indexes(project) if images else [])
    rows = (facts for index in indexes for facts in read_facts(index) if facts.sha256 in images)
    return [facts for facts in rows if erased_copies(marks, facts)]


def _measure(store: ImageStore, file: Path | str) -> Facts:
    if re.fullmatch("[0-9a-f]{64}", str(file)) and not Path(file).exists():
        return measure(store.read(str(file)))
    try:
        check_file_size(Path(file).stat().st_size)
        return measure(Path(file).read_bytes())
    except RefusedError as error:
        raise RefusedError(f"{file}: {error}. Give the photo's own file.") from None


def _outline(version: Version) -> Version:
    """With only the plans that are read here, since a thousand whole records are slow to hold."""
    plans = {name: {"plan": version.provenance[name]["plan"]} for name in ("finetune", "evaluate")}
    return replace(version, provenance=plans)


def _uses(
    ledger: Ledger, versions: Iterable[Version], held: Mapping[str, list[Split]]
) -> Iterable[Use]:
    served, gated_on = defaultdict(list), defaultdict(set)
    for period in served_periods(ledger.entries("release")):
        served[period.version].append(period)
    for gate in (entry.body for entry in ledger.entries("gate")):
        # A gate scores the versions that the candidate is held against, too.
        rivals = (check["against"] for check in gate["checks"])
        for ref in (f"{gate['model']}@{gate['version']}", *rivals):
            gated_on[ref].update(gate["datasets"])

    def holding(refs: Iterable[str], split: str) -> set[str]:
        return {ref for ref in refs if split in held.get(ref, ())}

    # A parent is registered before its children.
    trained: dict[str | None, Use] = {}
    validated: dict[str | None, set[str]] = defaultdict(set)
    for version in versions:
        ref, test = version.ref, version.provenance["evaluate"]["plan"]["split"]
        if datasets := holding(version.trained_on, "train"):
            trained[ref] = Use(ref, "training", sorted(datasets), None, served[ref])
        elif parent := trained.get(version.parent):
            source = parent.through or parent.version
            trained[ref] = Use(ref, "training", parent.datasets, source, served[ref])
        validated[ref] = holding(version.trained_on, "val") | validated[version.parent]
        scored = validated[ref] | holding(version.datasets["evaluate"], test)
        if ref in trained:
            yield trained[ref]
        elif datasets := scored | holding(gated_on[ref], "test"):
            yield Use(ref, "evaluation", sorted(datasets), None, served[ref])
