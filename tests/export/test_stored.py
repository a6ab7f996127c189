"""A checkpoint and its bundle, as each format has stored them, with made-up weights."""

import tarfile
from pathlib import Path

import pytest
from export.exporter import exporting_only

from vlops.export.bundle import export_bundle
from vlops.serving.runtime import Runtime


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("stored").iterdir()))
def test_a_stored_bundle_and_a_new_export_of_its_checkpoint_answer_as_it_did(file, tmp_path):
    with tarfile.open(file) as archive:
        archive.extractall(tmp_path, filter="data")
    stored = Runtime(tmp_path / "bundle")
    stored.replay_golden()
    tasks, decoding = stored.manifest.tasks, stored.manifest.decoding
    # Once loaded, it is a model like any other, and the recipes' tests write those as ONNX.
    with exporting_only(lambda graph: False):
        export_bundle(
            tmp_path / "checkpoint", tmp_path, tasks, tmp_path / "new", "float32", decoding
        )
        again = Runtime(tmp_path / "new")
    again.manifest = again.manifest.model_copy(update={"golden": stored.manifest.golden})
    again.replay_golden()
    assert [golden.task for golden in again.manifest.golden] == again.manifest.tasks == tasks
