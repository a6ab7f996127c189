"""What Kubeflow's tasks do. They share nothing but the DVC remote and the ledger."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from flatten_dict import flatten

from vlops.core.errors import UsageError, VlopsError
from vlops.core.files import write_json
from vlops.core.project import Project
from vlops.core.settings import NAME
from vlops.data.sharing import take_newest_data
from vlops.ledger.chain import Ledger
from vlops.orchestration.local import dvc_repo, reproduce
from vlops.orchestration.params import chosen_models, parse_changes, save_changes
from vlops.orchestration.provenance import SOURCE_FILE, source_state
from vlops.orchestration.registration import claim_remote
from vlops.orchestration.results import Outcome, Results, extend_lock
from vlops.orchestration.reuse import find_result, push_result
from vlops.orchestration.snapshots import opened_snapshot, take_snapshot
from vlops.orchestration.stages import PROVENANCE


@dataclass(frozen=True)
class Shown:
    """What a task has for Kubeflow's page."""

    outcome: Outcome | Literal["missing"]
    metrics: dict[str, float] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    html: str = ""


def start_run(run: str, remote: str, snapshot: str, newest_data: bool, changes: str) -> str:
    """Settle the snapshot that all of a run's tasks work on, and return its key."""
    if not NAME.fullmatch(run):
        raise VlopsError(f"Kubeflow gave {run!r} as the run's id. Upgrade Kubeflow Pipelines.")
    with opened_snapshot(remote, snapshot) as project, _failure_kept(project, run, "start"):
        claim_remote(project, Ledger.of(project))
        if newest_data:
            take_newest_data(project)
        for model, settings in _changes_by_model(changes).items():
            chosen_models(project, model, {})  # Refuses a model that is not there.
            save_changes(project, model, settings)
        if not (newest_data or changes):
            return snapshot
        write_json(project.root / SOURCE_FILE, source_state(project) | {"dirty": True})
        return take_snapshot(project)


def run_task(stage: str, run: str, remote: str, snapshot: str, compute: bool = True) -> Shown:
    """Find the stage's result on the remote, or else `compute` it."""
    with opened_snapshot(remote, snapshot) as project, _failure_kept(project, run, stage):
        results = Results(project, run)
        results.lock()
        with dvc_repo(project) as repo:
            entry = find_result(repo, stage)
        if entry:
            extend_lock(project, {stage: entry})
        elif compute:
            reproduce(project, [stage], single_item=True, pull=True, run_cache=False)
            with dvc_repo(project) as repo:
                push_result(repo, stage)
        else:
            return Shown("missing")
        outcome: Outcome = "reused" if entry else "ran"
        results.add(stage, outcome)
        return _shown(project, stage, outcome)


@contextmanager
def _failure_kept(project: Project, run: str, task: str) -> Iterator[None]:
    try:
        yield
    except VlopsError as error:
        Results(project, run).add_failure(task, error)
        raise


def _changes_by_model(text: str) -> dict[str, Any]:
    try:
        changes = parse_changes(shlex.split(text))
    except ValueError as error:
        raise UsageError(f"`changes` cannot be read: {error}.") from None
    if not all(isinstance(settings, dict) for settings in changes.values()):
        raise UsageError("Each of `changes` starts with its model, as in shop.finetune.steps=500.")
    return changes


def _shown(project: Project, stage: str, outcome: Outcome) -> Shown:
    metrics: dict[str, Any] = {}
    provenance = {}
    with dvc_repo(project) as repo:
        # DVC's file system reads these few files from the remote, and downloads nothing else.
        for out in repo.stage.get_target(stage).outs:
            if out.metric:
                metrics |= flatten(json.loads(repo.dvcfs.read_bytes(f"/{out.def_path}")), "dot")
            for path in repo.dvcfs.find(f"/{out.def_path}"):
                if path.endswith(f"/{PROVENANCE}"):
                    provenance = json.loads(repo.dvcfs.read_bytes(path))
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    reports = filter(None, map(project.store.find, provenance.get("reports", ())))
    return Shown(outcome, numbers, provenance, "".join(r.read_text("utf-8") for r in reports))
