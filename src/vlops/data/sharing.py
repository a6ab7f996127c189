"""A copy of the data's pointers on the remote, for scheduled runs, which have no git to pull."""

import shutil

from vlops.core.errors import RefusedError
from vlops.core.packs import pack, text_files, unpack
from vlops.core.project import Project
from vlops.data.datasets import dataset_names, version_numbers
from vlops.ledger.chain import Ledger

POINTERS = ("datasets/**/*.json", "datasets/**/*.dvc")
NEWEST = "newest-data.json"


def share_data(project: Project) -> None:
    pack(project, NEWEST, text_files(project, POINTERS))


def take_newest_data(project: Project) -> None:
    """Replace the data of a task's throwaway project with what was last shared."""
    if (project.root / "datasets").exists():
        shutil.rmtree(project.root / "datasets")
    unpack(project, NEWEST)
    require_newest_data(project)


def require_newest_data(project: Project) -> None:
    ledger = Ledger.of(project)
    for name in dataset_names(project):
        newest = max((entry.body["number"] for entry in ledger.entries("dataset", name)), default=0)
        if newest > version_numbers(project, name)[-1]:
            raise RefusedError(
                f"{name}@{newest} was added in another clone. Bring the clones together with git, "
                "and then run `vlops pipeline schedule` again."
            )
