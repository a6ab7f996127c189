"""`vlops run`: bring models up to date with their data, settings and code."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import starmap
from typing import Any

from vlops.core.errors import UsageError, unknown
from vlops.core.files import read_json
from vlops.core.project import Project, Runner
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, find_version
from vlops.orchestration.local import reproduce
from vlops.orchestration.params import chosen_models, parse_changes, save_changes
from vlops.orchestration.plans import Plan, differences, make_plans, stage_folder
from vlops.orchestration.results import Outcome
from vlops.orchestration.stages import PROVENANCE, STAGES

# The earlier stages whose results each stage computes with, and does not only wait for.
FEEDS = {"finetune": "pretrain", "export": "finetune", "evaluate": "export"}
DATA_KEYS = {"datasets", "data", "trained_on"}


@dataclass(frozen=True)
class Run:
    # Each stage as STAGE@MODEL, and whether it ran or an earlier result was reused.
    stages: dict[str, Outcome]
    versions: list[Version]
    # By version, what the evaluate stage recorded. A bundle that is scored anew keeps its version.
    evaluations: dict[str, dict[str, Any]]
    # Of the run on Kubeflow.
    id: str | None = None
    link: str | None = None


def run(
    project: Project,
    stage: str = "register",
    *,
    model: str | None = None,
    changes: Sequence[str] = (),
    on: Runner = "local",
    wait: bool = True,
) -> Run:
    """Run a stage and those before it, for one model or all. `changes` are saved in params.yaml.

    A run on Kubeflow that is not waited for has no stages or versions yet.
    """
    stages, started = _through(stage), datetime.now(UTC)
    if not wait and on != "kubeflow":
        raise UsageError("Only a run with `--on kubeflow` can be left without waiting.")
    parsed = parse_changes(changes)
    models = chosen_models(project, model, parsed)
    for name, settings in models.items():
        make_plans(project, name, settings)  # Wrong settings are refused before they are saved.
        if parsed:
            save_changes(project, name, parsed)

    targets = [f"{stage}@{name}" for name in models]
    # Tasks say for themselves whether they ran, since their clocks may not agree with this one.
    result, outcomes = Run({}, [], {}), {}
    if on == "local":
        reproduce(project, targets)
    elif on == "kfp-local":
        from vlops.orchestration.kubeflow import run_with_local_runner

        outcomes = run_with_local_runner(project, targets)
    else:
        from vlops.orchestration.cluster_runs import follow, submit
        from vlops.orchestration.server import Server

        started_run = submit(server := Server(project), targets)
        result = Run({}, [], {}, started_run, server.link(started_run))
        if not wait:
            return result
        outcomes = follow(server, started_run)

    for name in models:
        for one in stages:
            provenance = _provenance(project, name, one) or {}
            is_new = datetime.fromisoformat(provenance["started"]) >= started
            by_clock: Outcome = "ran" if is_new else "reused"
            result.stages[f"{one}@{name}"] = outcomes.get(f"{one}@{name}", by_clock)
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
                why = _changes(last["plan"], plans[one])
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


def _changes(old: Plan, new: Plan) -> list[str]:
    """A plan names its datasets in several places, and a change of them is said once."""
    found = list(differences(old, new))
    before, after = (", ".join(sorted(plan.get("datasets", ()))) or "none" for plan in (old, new))
    if before != after:
        others = (change for change in found if DATA_KEYS.isdisjoint(change[0].split(".")))
        return [f"data: {before} → {after}", *starmap(_describe, others)]
    return list(starmap(_describe, found))


def _describe(path: str, old: Any, new: Any) -> str:
    if old is None or new is None:
        return f"{path} is {'new' if old is None else 'gone'}"
    is_brief = max(len(str(old)), len(str(new))) < 40
    return f"{path}: {old} → {new}" if is_brief else f"{path} changed"
