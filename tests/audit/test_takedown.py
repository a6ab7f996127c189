import base64
import hashlib
import io
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from audit.crashes import crashed_copies
from audit.histories import contents, deliver, original, register, release, smaller
from data.deliveries import encode, write
from PIL import Image
from support import vlops

from vlops import api
from vlops.core.files import read_json, write_json
from vlops.core.images import decode_image
from vlops.data import tracking
from vlops.data.datasets import dataset_names, versions
from vlops.data.shards import ImageStore
from vlops.ledger.chain import Ledger
from vlops.training.feature_store import text_digest


def pictures_in(data):
    """Whatever can be decoded from a file, by its content and not its name."""
    if data[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            yield from (decode_image(archive.extractfile(one).read()) for one in archive)
    elif data.startswith(b"PAR1"):
        for pixels in pq.read_table(io.BytesIO(data)).to_pydict().get("thumbnail", ()):
            yield Image.frombytes("RGB", (16, 16), pixels)
    elif data.startswith(b"\x93NUMPY") and (rows := np.load(io.BytesIO(data))).ndim == 4:
        yield from map(Image.fromarray, rows)
    elif data.startswith((b"\x89PNG", b"\xff\xd8")):
        yield decode_image(data)
    for embedded in re.findall(rb"data:image/\w+;base64,([^\"]+)", data):
        yield decode_image(base64.b64decode(embedded))


def files_showing(project, photo):
    def small(image):
        return np.asarray(image.resize((8, 8), Image.Resampling.BOX), int)

    sought = small(decode_image(photo))
    return {
        file.relative_to(project.root).as_posix()
        for file in project.root.rglob("*")
        if file.is_file()
        and any(abs(small(one) - sought).max() < 30 for one in pictures_in(file.read_bytes()))
    }


def the_rest(project, erased):
    """Every other record, image and feature row, as the library reads them."""
    store, rest = ImageStore(project), {}
    for dataset in (d for name in dataset_names(project) for d in versions(project, name)):
        for record in dataset.records():
            rest[dataset.name, record] = store.read(record.images[0])
    for name in project.store.names("features/pixels"):
        shard = project.store.fetch(f"features/pixels/{name}")
        rows = map(bytes, np.load(shard / "rows.npy"))
        rest |= zip(read_json(shard / "images.json"), rows, strict=True)
    return {key: value for key, value in rest.items() if not any(e in str(key) for e in erased)}


COPIES = [hashlib.sha256(data).hexdigest() for data in (original(0), smaller(0))]


def test_a_plan_changes_nothing(shop, photo):
    before = contents(shop)
    plan = vlops("-C", shop.root, "takedown", photo).stdout
    assert contents(shop) == before
    for words in ("photos@2", "retrain", "shop@2 goes on answering in local", "backups", "--apply"):
        assert words in plan


def test_the_photo_goes_and_the_rest_stays(shop, photo):
    rest = the_rest(shop, COPIES)
    assert len(files_showing(shop, original(0))) == 2 * 2 * 3 + 2
    done = api.take_down(shop, photo, apply=True, reason="ticket 7")
    assert not files_showing(shop, original(0))
    assert (done.datasets, done.barred) == (["photos@3", "more@2"], ["shop@1", "shop@2"])
    assert read_json(done.receipt)["erased"] == done.erased
    assert api.verify(shop).problems == []
    assert [copy.name for copy in api.trace_image(shop, photo).copies] == [None, None]
    assert api.trace_image(shop, photo).versions == done.trace.versions
    for digest in COPIES:
        assert api.trace_image(shop, digest).datasets == done.trace.datasets

    entries = Ledger.of(shop).entries()
    assert api.take_down(shop, photo, apply=True).receipt == done.receipt
    assert Ledger.of(shop).entries() == entries

    for folder in (shop.store.folder, shop.root / ".dvc/cache"):
        shutil.rmtree(folder)
    for file in (*shop.root.glob("datasets/*/*.tar"), *shop.root.glob("datasets/*/*.parquet")):
        file.unlink()
    assert the_rest(shop, []) == rest


def test_features_of_its_texts_go_unless_another_record_has_the_text(shop, photo, tmp_path):
    regions = [{"box": [0, 0, 9, 9], "phrase": phrase} for phrase in ("Dana", "home")]
    lines = [
        {"image": "0.png", "caption": "Dana at home", "regions": regions},
        {"image": "0.png", "question": "Who?", "choices": ["Dana", "Kim"], "answer": "Dana"},
        *({"image": name, "caption": "a person"} for name in ("0.png", "1.png")),
    ]
    for seed in (0, 1):
        write(tmp_path / f"{seed}.png", original(seed))
    api.add_dataset(shop, "people", write(tmp_path / "labels.jsonl", lines))
    texts = list(map(text_digest, ["Dana at home", ("Who?", "Dana"), "home", "a person"]))

    def store_texts():
        with shop.store.writing("features/clip/texts") as draft:
            write_json(draft / "images.json", texts)
            np.save(draft / "rows.npy", [[0], [1], [2], [3]])

    store_texts()
    api.take_down(shop, photo, apply=True)
    [shard] = [shop.store.fetch(f"features/clip/{n}") for n in shop.store.names("features/clip")]
    assert read_json(shard / "images.json") == texts[3:]
    assert np.load(shard / "rows.npy").tolist() == [[3]]
    store_texts()
    assert [problem.what for problem in api.verify(shop).problems] == ["features/clip/texts"]


def test_it_cannot_come_back_and_its_versions_cannot_go_live(shop, photo):
    api.take_down(shop, photo, apply=True)
    another = encode(decode_image(original(0)).resize((90, 70)), "WEBP")
    for data in (original(0), smaller(0), another):
        with pytest.raises(api.RefusedError, match="taken down"):
            deliver(shop, "new", [(data, "train"), (original(9), "train")])
    assert deliver(shop, "new", [(original(9), "train")]).counts["images"] == 1

    later = [register(shop, ["photos@1"]), register(shop, ["photos@3"], parent="shop@2")]
    for ref in ("shop@1", *later):
        with pytest.raises(api.RefusedError, match="barred, and no waiver"):
            api.promote(shop, ref, waiver="please")
    retrained = register(shop, ["photos@3"])
    assert not api.lineage(shop, retrained)["barred_by"]
    release(shop, retrained)
    with pytest.raises(api.RefusedError, match="shop@2 is barred"):
        api.rollback(shop, "shop")


def test_a_test_photo_bars_nothing(shop, photo):
    photo.write_bytes(original(3))
    done = api.take_down(shop, photo, apply=True)
    assert [(use.version, use.purpose) for use in done.trace.versions] == [("shop@1", "evaluation")]
    assert not done.barred + api.lineage(shop, "shop@1")["barred_by"]


def test_a_shard_that_comes_back_without_a_pointer_is_found_and_erased(shop, photo, tmp_path):
    shards = [f for f in shop.root.glob("datasets/_images/*.tar") if original(0) in f.read_bytes()]
    stray = Path(shutil.copy(shards[0], tmp_path))
    api.take_down(shop, photo, apply=True)
    tracking.track(shop, [stray])
    assert [("taken down" in p.fault) for p in api.verify(shop).problems] == [True, True]
    api.take_down(shop, COPIES[0], apply=True)
    assert not files_showing(shop, original(0))


def test_another_branch_loses_no_images_and_is_named(shop, photo):
    [shard] = [f for f in shop.root.glob("datasets/_images/*.tar") if smaller(0) in f.read_bytes()]
    address = tracking.tracked_md5(shard)
    shutil.rmtree(shop.root / "datasets/more")
    for file in shard.parent.glob(f"{shard.stem}.*"):
        file.unlink()
    assert "more@1" in api.take_down(shop, photo, apply=True).out_of_reach[0]
    assert (shop.state / "remote/files/md5" / address[:2] / address[2:]).exists()


def test_a_stale_clone_cannot_erase_the_shards_of_a_newer_one(shop, photo, tmp_path):
    stale = shutil.copytree(shop.root / "datasets", tmp_path / "stale")
    api.take_down(shop, photo, apply=True)
    shutil.rmtree(shop.root / "datasets")
    shutil.copytree(stale, shop.root / "datasets")
    photo.write_bytes(original(1))
    before = contents(shop)
    with pytest.raises(api.RefusedError, match="git pull"):
        api.take_down(shop, photo, apply=True)
    assert contents(shop) == before


def test_what_learnt_from_another_branch_is_barred_until_that_is_searched(shop, photo, tmp_path):
    guilty, innocent = register(shop, ["more@1"]), "shop@3"
    [shard] = [f for f in shop.root.glob("datasets/_images/*.tar") if smaller(0) in f.read_bytes()]
    branch = [shop.root / "datasets/more", shop.root / "datasets/clean"]
    branch += shard.parent.glob(f"{shard.stem}.*")
    for path in branch:
        path.rename(tmp_path / path.name)
    api.take_down(shop, photo, apply=True)
    for path in branch:
        (tmp_path / path.name).rename(path)
    for ref in (guilty, innocent):
        with pytest.raises(api.RefusedError, match="Merge clean@1, more@1"):
            api.promote(shop, ref, waiver="please")
    assert [problem.what for problem in api.verify(shop).problems] == ["clean@1", "more@1"]

    assert guilty in api.take_down(shop, COPIES[0], apply=True).barred
    assert api.lineage(shop, guilty)["barred_by"]
    assert not api.lineage(shop, innocent)["barred_by"]
    assert not files_showing(shop, original(0))
    assert api.verify(shop).problems == []


@pytest.mark.parametrize("name", ["images.json", "rows.npy"])
def test_damaged_features_and_scores_do_not_stop_it(shop, photo, name):
    for file in shop.state.glob(f"**/features/*/*/{name}"):
        file.write_text("damaged")
    with shop.store.writing("scores/damaged.parquet") as draft:
        draft.write_text("damaged")
    api.take_down(shop, photo, apply=True)
    assert not files_showing(shop, original(0))
    assert not shop.store.names("features/pixels") + shop.store.names("scores")


def test_a_takedown_that_is_killed_loses_nothing_else_and_is_finished(shop, photo, tmp_path):
    def take_down(project):
        api.take_down(project, photo, apply=True)

    rest = the_rest(shop, COPIES)
    for crashed in crashed_copies(shop, take_down, tmp_path, 6):
        assert the_rest(crashed, COPIES) == rest
        take_down(crashed)
        assert the_rest(crashed, []) == rest
        assert not files_showing(crashed, original(0))
        assert api.verify(crashed).problems == []


def test_nothing_that_the_pipeline_stored_still_shows_the_photo(trained):
    [report] = trained.store.folder.glob("reports/*/*.html")
    dataset, store = api.open_dataset(trained, "photos"), ImageStore(trained)
    shutil.rmtree(trained.root / "scenes")
    shown = (encode(picture) for picture in pictures_in(report.read_bytes()))
    image = next(c for one in shown for c in store.copies_of(one) if c in dataset.images("train"))
    photo = store.read(image)
    assert {Path(file).suffix for file in files_showing(trained, photo)} == {
        *("", ".tar", ".parquet", ".npy", ".html")
    }
    assert api.take_down(trained, image, apply=True).barred == ["shop@1"]
    assert not files_showing(trained, photo)
    assert api.verify(trained).problems == []
    assert api.preview(trained)["pretrain@shop"]
