import csv
import errno
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.deliveries import captioned, put_photos, read, write
from support import vlops, vlops_json

from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.core.files import file_digest, read_json, write_json
from vlops.core.project import Project
from vlops.data import delivery, importing, scenes, shards, storage, tracking
from vlops.data.changes import compare
from vlops.data.datasets import dataset_names, open_dataset
from vlops.data.importing import add_dataset
from vlops.data.kinds import HAS_LABELS
from vlops.data.regions import decode_mask
from vlops.data.shards import ImageStore
from vlops.ledger.chain import Ledger


def test_every_kind_of_record_is_stored_as_it_was_read(project, tmp_path):
    file = scenes.write_scenes(tmp_path, 20, tasks=list(scenes.LABELS))
    added = add_dataset(project, "scenes", file)
    assert open_dataset(project, "scenes@1").records() == added.merged.records
    assert added.counts["tasks"].keys() == HAS_LABELS.keys()
    rows = [item.as_row() for item in added.delivery.items]
    assert read(write(tmp_path / "again.jsonl", rows)) == [i.record for i in added.delivery.items]
    [entry] = Ledger.of(project).entries("dataset", "scenes")
    assert entry.body["digest"] == added.dataset.digest
    for record in added.dataset.records():
        for region in record.regions:
            rows, columns = decode_mask(region, record.size).nonzero()
            assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == region.box


def test_more_labels_leave_the_pictures_of_the_scenes_alone(tmp_path):
    scenes.write_scenes(tmp_path / "a", 3)
    scenes.write_scenes(tmp_path / "b", 3, tasks=["choice"])
    assert len({file_digest(file) for file in tmp_path.glob("*/images/*")}) == 3


def test_only_new_images_are_measured_and_stored(project, tmp_path, monkeypatch):
    add_dataset(project, "shop", captioned(tmp_path, range(10)))
    measured, measure = [], delivery.measure
    monkeypatch.setattr(
        delivery, "measure", lambda d, name: measured.append(name) or measure(d, name)
    )
    added = add_dataset(project, "shop", captioned(tmp_path, range(11)))
    assert measured == ["10.png"]
    assert [added.delivery.counts()[s] for s in ("accepted", "already present")] == [1, 10]
    assert len(ImageStore(project).facts) == 11
    assert add_dataset(project, "shop", tmp_path / "labels.jsonl").dataset.ref == "shop@2"
    assert len(open_dataset(project, "shop@1").records()) == 10


def test_an_id_corrects_its_record_but_never_erases_another(project, tmp_path):
    put_photos(tmp_path, "a.png", "b.png")

    def add(*rows):
        file = write(tmp_path / "labels.jsonl", [{"id": 1, "image": "a.png"} | row for row in rows])
        return add_dataset(project, "shop", file)

    add({"caption": "a cta"})
    assert add({"caption": "a cat"}).delivery.counts()["corrected"] == 1
    for rows, reason in [
        ([{"image": "b.png", "caption": "a dog"}], "is of another image"),
        ([{"question": "What?", "answer": "cat"}], "is for another task"),
        ([{"caption": "one"}, {"caption": "two"}], "is also that of .*line 1"),
    ]:
        with pytest.raises(RefusedError, match=reason):
            add(*rows)
    assert [record.caption for record in open_dataset(project, "shop").records()] == ["a cat"]


def test_a_second_coco_delivery_may_restart_its_ids_and_names(project, tmp_path):
    for number in range(2):
        put_photos(tmp_path, "1.jpg", first=number)
        images, captions = (
            [{"id": 1, "file_name": "1.jpg"}],
            [{"id": 1, "image_id": 1, "caption": "x"}],
        )
        file = write(tmp_path / "coco.json", {"images": images, "annotations": captions})
        assert len(add_dataset(project, "shop", file).dataset.images()) == number + 1


def test_a_rejected_record_refuses_the_import_and_is_accounted_for(project, tmp_path):
    put_photos(tmp_path, "a.png")
    file = write(tmp_path / "labels.csv", "image,caption\na.png,ok\n=cmd().png,@SUM(1)\na.png,ok")
    with pytest.raises(RefusedError, match=r"(?s)labels\.csv, line 3: .*--skip-rejected"):
        add_dataset(project, "shop", file, account=tmp_path / "account.csv")
    assert not (project.root / "datasets").exists()
    rows = csv.DictReader((tmp_path / "account.csv").read_text("utf-8-sig").splitlines())
    assert [(row["status"], row["place"], row["image"], row["text"]) for row in rows] == [
        ("rejected", "line 3", "'=cmd().png", "'@SUM(1)"),
        ("accepted", "line 2", "a.png", "ok"),
        ("already present", "line 4", "a.png", "ok"),
    ]
    assert len(add_dataset(project, "shop", file, skip_rejected=True).dataset.records()) == 1


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize(
    "step", [(storage, "write_records"), (tracking, "track"), (importing, "write_json")]
)
def test_an_import_that_is_cut_short_leaves_no_version(
    project, tmp_path, monkeypatch, step, failure
):
    original = getattr(*step)

    def fail(*arguments):
        original(*arguments)
        raise failure

    file = captioned(tmp_path, range(3))
    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(*step, fail)
        add_dataset(project, "shop", file)
    assert dataset_names(project) == Ledger.of(project).entries("dataset") == []
    assert not (project.state / "import").exists()
    assert add_dataset(project, "shop", file).dataset.ref == "shop@1"


def test_a_copy_with_only_the_pointers_fetches_what_it_reads(project, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_IMAGES", 4)
    dataset = add_dataset(project, "shop", captioned(tmp_path, range(10))).dataset
    left_out = shutil.ignore_patterns(".git", ".vlops", "cache", "*.tar", "*.parquet")
    copy = Project(shutil.copytree(project.root, tmp_path / "copy", ignore=left_out))
    config = f"[core]\nno_scm = true\n['remote \"folder\"']\nurl = {project.state / 'remote'}\n"
    write(copy.root / ".dvc/config.local", config)
    assert open_dataset(copy, "shop").records() == dataset.records()
    with ThreadPoolExecutor(4) as pool:
        files = set(pool.map(ImageStore(copy).read, dataset.images()))
    assert files == {file.read_bytes() for file in tmp_path.glob("*.png")}


def test_a_remote_that_fails_leaves_no_version(project, tmp_path):
    write(project.state / "remote", "a file in the folder's place")
    with pytest.raises(VlopsError, match="remote"):
        add_dataset(project, "shop", captioned(tmp_path, [0]))
    assert dataset_names(project) == []


def test_dvc_restores_a_damaged_shard(project, tmp_path):
    [image] = add_dataset(project, "shop", captioned(tmp_path, [0])).dataset.images()
    [shard] = shards.shard_folder(project).glob("*.tar")
    shard.chmod(0o644)
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(VlopsError, match="is damaged") as error:
        ImageStore(project).read(image)
    command = str(error.value).split("`")[1].split()
    subprocess.run([sys.executable, "-m", *command], cwd=project.root, check=True)
    assert ImageStore(project).read(image) == (tmp_path / "0.png").read_bytes()


def test_wrong_names_and_newer_formats_are_refused(project, tmp_path):
    add_dataset(project, "shop", captioned(tmp_path, [0]))
    for ref, message in (("shpo", "Did you mean 'shop'"), ("shop@2", "newest is shop@1")):
        with pytest.raises(UsageError, match=message):
            open_dataset(project, ref)
    manifest = project.root / "datasets/shop/1.json"
    write_json(manifest, read_json(manifest) | {"format": 2})
    with pytest.raises(VlopsError, match="newer vlops"):
        open_dataset(project, "shop")


def test_a_change_of_label_is_a_correction_even_without_ids(tmp_path):
    put_photos(tmp_path, "a.png")

    def answers(*pairs):
        rows = [{"image": "a.png", "question": q, "answer": a, "split": "val"} for q, a in pairs]
        return read(write(tmp_path / "labels.jsonl", rows))

    changes = compare(answers("ax", "bx", "cx"), answers("ax", "by", "dx"))
    [(old, new)], [added], [removed] = changes.corrected, changes.added, changes.removed
    assert (old.answers, new.answers, added.question, removed.question) == (
        ("x",),
        ("y",),
        "d",
        "c",
    )


def test_the_commands(project, tmp_path):
    file = captioned(tmp_path, range(4))
    printed = vlops("data", "check", file, "--records", "--set", "tags=a|b", cwd=tmp_path).stdout
    assert [json.loads(line)["tags"] for line in printed.splitlines()] == [["a", "b"]] * 4
    data = ("-C", project.root, "data")
    added = vlops_json(*data, "add", "shop", file)
    assert (added["dataset"], added["accepted"]) == ("shop@1", 4)
    add_dataset(project, "shop", captioned(tmp_path, range(1, 6)), replace=True)
    assert [row["records"] for row in vlops_json(*data, "list")] == [4, 5]
    assert "retrieval (5)" in vlops(*data, "show", "shop").stdout
    assert "2 added, 0 corrected, 1 removed" in vlops(*data, "diff", "shop@1", "shop@2").stdout
    (tmp_path / "1.png").unlink()
    assert "line 1: 1.png: no such file" in vlops(*data, "check", file, expect=3).stderr
