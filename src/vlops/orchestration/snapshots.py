"""A project's small files, packed onto the DVC remote so that a task can start from nothing."""

import json
from pathlib import Path

from dvc.repo import Repo

from vlops.core.files import digest_of
from vlops.core.project import Project
from vlops.orchestration.init import DVC_CONFIG
from vlops.orchestration.local import dvc_repo
from vlops.orchestration.provenance import SOURCE_FILE, source_state

CONTENTS = (
    "params.yaml",
    "dvc.yaml",
    "environments.yaml",
    ".dvcignore",
    "models",
    "data_contracts",
    "datasets",
)


def remote_url(project: Project) -> str:
    with dvc_repo(project) as repo:
        return str(repo.config["remote"][repo.cloud.get_remote().name]["url"])


def take_snapshot(project: Project) -> str:
    """Store the settings, recipes, contracts and data pointers, and return their key."""
    roots = [project.root / name for name in CONTENTS]
    files = {
        path.relative_to(project.root).as_posix(): path.read_text("utf-8")
        for root in roots
        for path in sorted([root, *root.rglob("*")])
        if path.is_file() and path.suffix in ("", ".yaml", ".json", ".dvc")
    }
    files[SOURCE_FILE] = json.dumps(source_state(project))
    key = f"snapshots/{digest_of(files)}.json"
    with project.store.writing(key) as draft:
        draft.write_text(json.dumps(files))
    return key


def open_snapshot(folder: Path, remote: str, key: str) -> Project:
    """Make a project in an empty folder."""
    (folder / ".dvc").mkdir()
    (folder / ".dvc" / "config").write_text(DVC_CONFIG)
    with Repo(str(folder), config={"core": {"no_scm": True}}) as repo, repo.config.edit() as config:
        config["core"]["no_scm"] = True
        config["remote"]["folder"]["url"] = remote
    project = Project(folder)
    for name, text in json.loads(project.store.fetch(key).read_bytes()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return project
