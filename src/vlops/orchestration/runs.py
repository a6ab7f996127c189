"""`vlops run`: bring models up to date with their data, settings and code."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from vlops.core.errors import unknown
from vlops.core.files import read_json
from vlops.core.project import Project, Runner
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, find_version
from vlops.orchestration.local import reproduce
from vlops.orchestration.params import chosen_models, parse_changes, save_changes
from vlops.orchestration.plans import differences, make_plans, stage_folder
from vlops.orchestration.stages import PROVENANCE, STAGES

# The earlier stages whose results each stage computes with, and does not only wait for.
FEEDS = {"finetune": "pretrain", "export": "finetune", "evaluate": "export"}


@dataclass(frozen=True)
class Run:
    # Each stage as STAGE@MODEL, and whether it ran or an earlier result was reused.
    stages: dict[str, Literal["ran", "reused"]]
    versions: list[Version]
    # By version, what the evaluate stage recorded. A bundle that is scored anew keeps its version.
    evaluations: dict[str, dict[str, Any]]


def run(
    project: Project,
    stage: str = "register",
    *,
    model: str | None = None,
    changes: Sequence[str] = (),
    on: Runner = "local",
) -> Run:
    """Run a stage and those before it, for one model or all. `changes` are saved in params.yaml."""
    stages, started = _through(stage), datetime.now(UTC)
    parsed = parse_changes(changes)
    models = chosen_models(project, model, parsed)
    for name, settings in models.items():
        make_plans(project, name, settings)  # Wrong settings are refused before they are saved.
        if parsed:
            save_changes(project, name, parsed)

    targets = [f"{stage}@{name}" for name in models]
    if on == "local":
        reproduce(project, targets)
    else:
        from vlops.orchestration.kubeflow import run_with_local_runner

        run_with_local_runner(project, targets)

    result = Run({}, [], {})
    for name in models:
        for one in stages:
            provenance = _provenance(project, name, one) or {}
            is_new = datetime.fromisoformat(provenance["started"]) >= started
            result.stages[f"{one}@{name}"] = "ran" if is_new else "reused"
            if one == "register":
                result.versions.append(find_version(Ledger.of(project), provenance["version"]))
                evaluation = _provenance(project, name, "evaluate") or {}
                result.evaluations[provenance["version"]] = evaluation
    return result


def preview(
    project: Project,
    stage: str = "register",
    *,
    model: str | None = None,
    changes: Sequence[str] = (),
) -> dict[str, list[str]]:
    """Why each stage would run, which for an up-to-date stage is an empty list. Changes nothing."""
    reasons: dict[str, list[str]] = {}
    for name, settings in chosen_models(project, model, parse_changes(changes)).items():
        plans = make_plans(project, name, settings)
        for one in _through(stage):
            last = _provenance(project, name, one)
            if one == "register":
                why = ["it always runs, and the same bundle keeps its version"]
            elif last is None:
                why = ["it has no result yet"]
            else:
                why = [_describe(*change) for change in differences(last["plan"], plans[one])]
                if reasons.get(f"{FEEDS.get(one)}@{name}"):
                    why.append(f"{FEEDS[one]} would run")
            reasons[f"{one}@{name}"] = why
    return reasons


def _through(stage: str) -> list[str]:
    names = list(STAGES)
    if stage not in names:
        raise unknown("stage", stage, names)
    return names[: names.index(stage) + 1]


def _provenance(project: Project, model: str, stage: str) -> dict[str, Any] | None:
    path = stage_folder(project, model, stage) / PROVENANCE
    return read_json(path) if path.is_file() else None


def _describe(path: str, old: Any, new: Any) -> str:
    if old is None or new is None:
        return f"{path} is {'new' if old is None else 'gone'}"
    is_brief = max(len(str(old)), len(str(new))) < 40
    return f"{path}: {old} → {new}" if is_brief else f"{path} changed"
