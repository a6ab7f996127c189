"""Studying a registered version's explanations. Importing this does not load torch."""

from collections.abc import Sequence
from typing import Any

from vlops.core.project import Project
from vlops.core.records import Split
from vlops.core.settings import listed
from vlops.data.datasets import open_dataset
from vlops.evaluation.explanations.settings import StudySettings
from vlops.evaluation.versions import fetch_bundle, refuse_overlap
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import ancestry, find_version


def study_version(
    project: Project,
    ref: str,
    data: Sequence[str],
    split: Split = "test",
    settings: StudySettings | None = None,
) -> dict[str, Any]:
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    datasets = [open_dataset(project, name) for name in listed(data)]
    if split != "train":
        for ancestor in ancestry(ledger, version):
            refuse_overlap(project, datasets, split, ancestor.trained_on, ancestor.ref)

    from vlops.evaluation.explanations.study import study_explanations

    found = study_explanations(project, fetch_bundle(project, version), datasets, split, settings)
    return {"version": version.ref, "datasets": [dataset.ref for dataset in datasets], **found}
