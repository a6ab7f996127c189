"""Training keeps records and features on disk."""

import shutil
import tracemalloc

import numpy as np
import pytest

from vlops.core.architecture import Vision
from vlops.core.errors import VlopsError
from vlops.core.files import write_json
from vlops.core.records import Record
from vlops.data.importing import add_dataset
from vlops.data.scenes import LABELS, write_scenes
from vlops.tasks import TASKS
from vlops.training.extraction import extract_features
from vlops.training.feature_store import Features
from vlops.training.features import Encoder
from vlops.training.records import RecordFile, Streamed, selected

# Two end in zero bytes, which numpy drops from its strings.
A, B, C, D = "ab" * 31 + "00", "00" * 32, "ab" * 31 + "01", "ff" * 32


def store_shard(project, name, values):
    with project.store.writing(f"features/encoder/{name}") as draft:
        write_json(draft / "images.json", list(values))
        np.save(draft / "rows.npy", [np.full((2, 3), one, "f2") for one in values.values()])


def test_each_tasks_records_come_back_from_the_file_as_they_were(project):
    labels = write_scenes(project.root / "scenes", 12, tasks=list(LABELS))
    records = add_dataset(project, "photos", labels).dataset.records("train")
    assert TASKS["referring"].select(records)  # It makes several records of one, with regions.
    for task in TASKS.values():
        file = RecordFile(selected(task, Streamed(project, ["photos"], ["train"])), project.state)
        assert [file[row] for row in range(len(file))] == task.select(records)


def test_a_record_costs_only_its_offset(tmp_path):
    tracemalloc.start()
    file = RecordFile((Record(str(n), (A,), "a caption") for n in range(20_000)), tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 24 * len(file)


def test_only_the_shards_that_are_read_are_downloaded(project):
    store_shard(project, "1", {A: 1, B: 2})
    store_shard(project, "2", {C: 3, A: 4})
    shutil.rmtree(folder := project.store.folder / "features")
    features = Features(project, "encoder")
    assert [one in features for one in (A, B, C, D)] == [True, True, True, False]
    assert A not in Features(project, "another") and not folder.exists()
    features.download([A])
    assert [shard.name for shard in folder.glob("*/*")] == ["1"]
    assert features.read([C, A, B]).tolist() == [[[one] * 3] * 2 for one in (3, 1, 2)]

    file = folder / "encoder/1/rows.npy"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(VlopsError, match="cut short"):
        features.read([B])


def test_a_lone_transposed_row_is_read_as_it_was_made(project, monkeypatch):
    [image] = add_dataset(project, "one", write_scenes(project.root / "scenes", 1)).dataset.images()
    made = np.arange(6.0).reshape(1, 2, 3).transpose(0, 2, 1)
    monkeypatch.setattr(Encoder, "encode_pixels", lambda *_: made)
    encoder = Encoder(project, Vision(backbone="test_resnet", pretrained=False, frozen=False), {})
    assert (extract_features(encoder, {image}).read([image]) == made).all()
