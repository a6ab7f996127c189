import shutil
from pathlib import Path

import pytest

from vlops.core.errors import VlopsError


def write(store, key):
    with store.writing(key) as draft:
        draft.mkdir()
        (draft / "file").write_text("whole")


def test_a_key_comes_back_from_the_remote(project):
    write(project.store, "things/a")
    shutil.rmtree(project.store.folder)
    assert project.store.names("things") == ["a"]
    assert (project.store.fetch("things/a") / "file").read_text() == "whole"


def test_a_failed_write_leaves_nothing(project):
    with pytest.raises(KeyboardInterrupt), project.store.writing("things/a") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert list((project.store.folder / "things").iterdir()) == []
    with pytest.raises(VlopsError, match="neither"):
        project.store.fetch("things/a")


def test_an_upload_is_judged_by_the_files_that_are_there(project):
    write(project.store, "things/a")
    content = project.store.fetch("things/a")
    assert project.store.is_uploaded("things/a", content)
    Path(project.store.remote("things/a/file")[1]).unlink()
    assert not project.store.is_uploaded("things/a", content)
