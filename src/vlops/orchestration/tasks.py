"""What a Kubeflow task does. Tasks share nothing but the DVC remote and the ledger."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dvc.utils.serialize import dump_yaml

from vlops.core.files import read_json
from vlops.core.project import Project
from vlops.core.settings import read_yaml
from vlops.orchestration.local import dvc_repo, reproduce
from vlops.orchestration.plans import stage_folder
from vlops.orchestration.snapshots import open_snapshot
from vlops.orchestration.stages import PROVENANCE

if TYPE_CHECKING:
    from vlops.release.promotion import Unattended

# dvc.lock's entry for each stage.
Lock = dict[str, Any]


def run_task(stage: str, remote: str, snapshot: str, upstream: str) -> Lock:
    """Run a stage, or find its result on the remote. `upstream` is a JSON list of locks."""
    with tempfile.TemporaryDirectory(prefix="vlops-task-") as folder:
        project = open_snapshot(Path(folder), remote, snapshot)
        for lock in json.loads(upstream):
            extend_lock(project, lock)
        reproduce(project, [stage], single_item=True, pull=True)
        with dvc_repo(project) as repo:
            repo.push([stage], run_cache=True)
        return read_lock(project)


def run_release_task(
    ref: str, environment: str, remote: str, snapshot: str, upstream: str
) -> "Unattended":
    """Release a version unattended. A model's name means the version that `upstream` registered."""
    from vlops.release.promotion import promote_unattended  # Stages have no use for it.

    with tempfile.TemporaryDirectory(prefix="vlops-task-") as folder:
        project, stage = open_snapshot(Path(folder), remote, snapshot), f"register@{ref}"
        for lock in json.loads(upstream):
            adopt_results(project, {stage: lock[stage]})
            ref = read_json(stage_folder(project, ref, "register") / PROVENANCE)["version"]
        return promote_unattended(project, ref, environment)


def read_lock(project: Project) -> Lock:
    path = project.root / "dvc.lock"
    return dict(read_yaml(path).get("stages", {})) if path.exists() else {}


def extend_lock(project: Project, lock: Lock) -> None:
    dump_yaml(project.root / "dvc.lock", {"schema": "2.0", "stages": read_lock(project) | lock})


def adopt_results(project: Project, lock: Lock) -> None:
    """Take over what tasks have made, so that nothing reruns here."""
    extend_lock(project, lock)
    with dvc_repo(project) as repo:
        repo.pull(list(lock), force=True, run_cache=True)
