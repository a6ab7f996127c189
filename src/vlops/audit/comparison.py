"""Why two versions differ."""

from dataclasses import dataclass
from typing import Any

from vlops.audit.images import stored_records
from vlops.audit.lineage import HARDWARE, TRAINING
from vlops.core.errors import VlopsError
from vlops.core.project import Project
from vlops.core.records import Record
from vlops.data.changes import compare
from vlops.data.datasets import open_dataset
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, find_version
from vlops.orchestration.plans import differences

# By dotted path, the value before and the value after.
Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Comparison:
    before: str
    after: str
    same_weights: bool
    causes: Changes
    # For each change of data, how many records were added, corrected and removed, if known.
    records: dict[str, dict[str, int] | None]
    scores: Changes
    # Scores on different data cannot be compared. `vlops evaluate` scores both on the same.
    same_test_data: bool


def compare_versions(project: Project, before: str, after: str) -> Comparison:
    ledger = Ledger.of(project)
    old, new = find_version(ledger, before), find_version(ledger, after)
    records = {
        stage: _record_changes(project, old.datasets[stage], new.datasets[stage])
        for stage in old.datasets
        if old.datasets[stage] != new.datasets[stage]
    }
    tests = [version.provenance["evaluate"]["plan"] for version in (old, new)]
    return Comparison(
        before=old.ref,
        after=new.ref,
        same_weights=old.checkpoint == new.checkpoint,
        causes=changes(_inputs(old), _inputs(new)),
        records=records,
        scores=changes(old.scores, new.scores),
        same_test_data=all(tests[0][key] == tests[1][key] for key in ("datasets", "split")),
    )


def changes(old: Any, new: Any) -> Changes:
    return {path: (one, other) for path, one, other in differences(old, new)}


def conditions(stage: dict[str, Any]) -> dict[str, Any]:
    """What a stage's result can depend on, besides its data and settings."""
    recorded = {key: stage.get(key) for key in ("libraries", "image", *HARDWARE)}
    return {"code": stage["plan"]["code"], "pretrained": stage["plan"].get("revisions"), **recorded}


def _inputs(version: Version) -> dict[str, Any]:
    stages = version.provenance
    return {
        "data": {stage: ", ".join(refs) for stage, refs in version.datasets.items()},
        "recipe": stages["register"]["plan"]["recipe"],
        "encoder": stages["extract"]["encoder"],
        "stages": {name: conditions(stages[name]) for name in (*TRAINING, "export", "evaluate")},
        "source": stages["finetune"]["source"],
    }


def _record_changes(
    project: Project, old: dict[str, str], new: dict[str, str]
) -> dict[str, int] | None:
    def records(ours: dict[str, str], theirs: dict[str, str]) -> list[Record]:
        """With those that a takedown hides, since their removal may be the difference."""
        datasets = (open_dataset(project, ref) for ref in ours if ref not in theirs)
        return [record for dataset in datasets for record in stored_records(dataset)]

    try:
        found = compare(records(old, new), records(new, old))
    except VlopsError:  # The data is on another branch.
        return None
    return {name: len(getattr(found, name)) for name in ("added", "corrected", "removed")}
