"""Projects with labelled pictures, for the tests of serving, releases and monitoring."""

import json
import shutil

import pytest
from release.bundles import add_pictures

from vlops.core.project import Project
from vlops.orchestration.init import init_project


def new_shop(tmp_path_factory):
    """A project whose dataset has 210 test pictures. It is made once, then copied."""
    original = tmp_path_factory.getbasetemp() / "original-shop"
    if not original.exists():
        project = init_project(original)
        add_pictures(project, 210, split="test")
        add_pictures(project, 9, first_seed=1000, split="train")
    return Project(shutil.copytree(original, tmp_path_factory.mktemp("shop") / "shop"))


@pytest.fixture
def shop(tmp_path_factory):
    return new_shop(tmp_path_factory)


def configure(project, **environments):
    (project.root / "environments.yaml").write_text(json.dumps(environments))
