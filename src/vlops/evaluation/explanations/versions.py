"""Studying a registered version's explanations. Importing this does not load torch."""

from collections.abc import Sequence
from typing import Any

from vlops.core.project import Project
from vlops.core.records import Split
from vlops.evaluation.explanations.settings import StudySettings
from vlops.evaluation.versions import fetch_bundle, open_held_out


def study_version(
    project: Project,
    ref: str,
    data: Sequence[str],
    split: Split = "test",
    settings: StudySettings | None = None,
) -> dict[str, Any]:
    version, datasets = open_held_out(project, ref, data, split)

    from vlops.evaluation.explanations.study import study_explanations

    found = study_explanations(project, fetch_bundle(project, version), datasets, split, settings)
    return {"version": version.ref, "datasets": [dataset.ref for dataset in datasets], **found}
