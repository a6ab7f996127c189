import os
import shutil

import pytest
from hypothesis import settings

from vlops.core.project import Project
from vlops.data.importing import add_dataset
from vlops.data.scenes import write_scenes
from vlops.orchestration.init import init_project
from vlops.orchestration.runs import run

pytest_plugins = ["services"]
# So that results do not depend on the CPU. The sweep of the recipes trains in bf16.
os.environ["VLOPS_FLOAT32"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    return init_project(tmp_path / "shop")


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    """A project with `shop@1`, a tiny model trained for a few steps. Tests must not change it."""
    project = init_project(tmp_path_factory.mktemp("trained") / "shop")
    add_dataset(project, "photos", write_scenes(project.root / "scenes", 320))
    run(project, changes=["size=tiny", "pretrain.steps=10", "finetune.steps=10"])
    return project


@pytest.fixture
def trained(trained_once, tmp_path):
    """A copy of that project, to do anything with."""
    return Project(shutil.copytree(trained_once.root, tmp_path / "shop", symlinks=True))
