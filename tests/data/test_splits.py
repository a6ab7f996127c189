import hashlib
import itertools
import random

import numpy as np
import pyarrow as pa
import pytest
from data.deliveries import captioned, encode, photo, review, write

from vlops.core.errors import RefusedError
from vlops.data import scenes
from vlops.data.copies import MAX_BITS, find_copies
from vlops.data.facts import measure
from vlops.data.importing import add_dataset
from vlops.data.shards import ImageStore, facts_table, stack_thumbnails
from vlops.data.splits import overlap


def splits(dataset):
    return {record.caption: record.split for record in dataset.records()}


def copies_of(folder, seeds, name="copies.jsonl", **fields):
    """A file of the photos of these seeds, renamed, halved and re-encoded."""
    for seed in seeds:
        photo(seed).resize((50, 50)).save(folder / f"copy{seed}.jpg", quality=70)
    rows = [{"image": f"copy{s}.jpg", "caption": f"copy {s}", **fields} for s in seeds]
    return write(folder / name, rows)


def test_photos_are_dealt_80_10_10_whatever_the_order_of_the_file(tmp_path):
    forward = review(captioned(tmp_path, range(40)))
    assert [forward.counts[split]["images"] for split in ("train", "val", "test")] == [32, 4, 4]
    assert review(captioned(tmp_path, range(39, -1, -1))).merged.records == forward.merged.records


def test_copies_share_a_split_in_every_dataset_and_old_records_never_move(project, tmp_path):
    first = add_dataset(project, "one", captioned(tmp_path, range(20))).dataset
    files = [captioned(tmp_path, range(20, 40)), copies_of(tmp_path, range(40))]
    both = splits(add_dataset(project, "two", files).dataset) | splits(first)
    assert all(both[f"copy {n}"] == both[f"photo {n}"] for n in range(40))
    grown = add_dataset(project, "one", captioned(tmp_path, range(10, 50))).dataset
    assert splits(first).items() <= splits(grown).items()
    again = add_dataset(project, "one", captioned(tmp_path, range(5, 60)), replace=True).dataset
    assert all(splits(again)[f"photo {n}"] == splits(grown)[f"photo {n}"] for n in range(5, 50))


def test_groups_and_pairs_stay_together(tmp_path):
    files = [captioned(tmp_path, range(n, n + 6), f"{n}.jsonl", group=n) for n in range(0, 30, 6)]
    files.append(write(tmp_path / "pair.jsonl", [{"images": ["0.png", "6.png"], "label": "x"}]))
    records = review(files).merged.records
    assert len({(record.group, record.split) for record in records}) == 5 + 1
    assert len({record.split for record in records if record.group in ("0", "6", None)}) == 1


def test_a_new_photo_that_bridges_two_splits_is_set_aside(project, tmp_path):
    train = captioned(tmp_path, [0], "train.jsonl", group="shoe")
    add_dataset(project, "shop", [train, captioned(tmp_path, [1], "test.jsonl")])
    files = [copies_of(tmp_path, [1], group="shoe"), captioned(tmp_path, [2], group="shoe")]
    added = add_dataset(project, "shop", files)
    assert [item.status for item in added.delivery.items] == ["set aside", "accepted"]
    assert splits(added.dataset) == {"photo 0": "train", "photo 1": "test", "photo 2": "train"}
    assert len(ImageStore(project).facts) == 3


def test_supplied_splits_that_leak_are_named_and_can_be_repaired(project, tmp_path):
    files = [captioned(tmp_path, range(3), "train.jsonl"), copies_of(tmp_path, [1], "test.jsonl")]
    with pytest.raises(RefusedError, match="--repair-splits") as refusal:
        add_dataset(project, "shop", files)
    assert "1.png is put in train" in str(refusal.value)
    assert "copy1.jpg is put in test" in str(refusal.value)
    repaired = splits(add_dataset(project, "shop", files, repair_splits=True).dataset)
    assert repaired == {"photo 0": "train", "photo 1": "test", "copy 1": "test", "photo 2": "train"}
    with pytest.raises(RefusedError, match=r"0\.png is in train of shop@1; 0\.png is put in val"):
        add_dataset(project, "other", captioned(tmp_path, [0], "dev.jsonl"))


def test_a_supplied_test_split_is_not_added_to(tmp_path):
    files = [captioned(tmp_path, range(20)), captioned(tmp_path, [20], "test.jsonl")]
    assert review(files).counts["test"]["records"] == 1


def test_val_can_be_made_from_train_after_the_fact(project, tmp_path):
    files = [captioned(tmp_path, range(20), "train.jsonl"), captioned(tmp_path, [20], "test.jsonl")]
    assert add_dataset(project, "shop", files).counts["val"]["records"] == 0
    for replace in (True, False):
        dataset = add_dataset(project, "shop", files, replace=replace, make_val=True).dataset
        assert (dataset.number, len(dataset.images("val")), len(dataset.images("test"))) == (
            2,
            2,
            1,
        )


def test_stored_copies_are_found(project, tmp_path):
    add_dataset(project, "shop", [captioned(tmp_path, range(8)), copies_of(tmp_path, [0])])
    names = ["copy0.jpg", *(f"{n}.png" for n in range(8))]
    copy, *photos = (hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in names)
    assert overlap(project, {copy, photos[1], photos[2]}, {*photos[:2]}) == {copy, photos[1]}
    assert overlap(project, {copy}, set()) == set()
    store = ImageStore(project)
    assert store.copies_of(encode(photo(0).resize((80, 60)), "WEBP")) == sorted([copy, photos[0]])
    assert store.copies_of(encode(photo(99))) == []


def test_scenes_that_differ_in_one_colour_or_shape_are_not_copies():
    things = itertools.product(scenes.COLOURS, scenes.SHAPES, ["top left"], [(9, 9, 45, 45)])
    drawn = (scenes.draw_scene([scenes.Thing(*thing)], random.Random(0)) for thing in things)
    facts = {f.sha256: f for f in map(measure, map(encode, drawn))}
    table = facts_table(list(facts.values()))
    assert not find_copies(
        table, table, lambda some: stack_thumbnails(facts[i].thumbnail for i in some)
    )


def test_the_hash_index_finds_what_comparing_every_pair_finds():
    rng = np.random.default_rng(0)
    flips = np.packbits(rng.random((2000, 64)) < 0.06, axis=1).view(np.uint64).ravel()
    hashes = rng.choice(rng.integers(0, 2**64, 200, np.uint64), 2000) ^ flips
    names, brightness = [*map(str, range(2000))], rng.uniform(0, 255, 2000)
    table = pa.table({"sha256": names, "phash": hashes.view(np.int64), "brightness": brightness})
    found = find_copies(table, table, lambda some: np.zeros((len(some), 1), np.uint8))
    close = np.argwhere(np.bitwise_count(hashes[:, None] ^ hashes) <= MAX_BITS)
    assert set(found) == {(str(one), str(other)) for one, other in close if one != other}
