import json
from pathlib import Path

import numpy as np
import pytest
from audit.histories import original, register
from data.deliveries import write
from release import bundles
from support import vlops

from vlops import api
from vlops.data.shards import ImageStore
from vlops.evaluation.scores import score_bundle
from vlops.evaluation.versions import fetch_bundle
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version


def test_the_ten_nearest_come_in_the_order_of_their_match_scores(shop, album):
    api.update_index(shop, "shop", album)
    files = sorted(map(str, album.iterdir()))
    served = api.predict(shop, "shop", "retrieval", files, ["red"])
    similarity = np.array(served["image_embeddings"]) @ served["text_embeddings"][0]
    match, nearest = np.ravel(served["match"]), np.argsort(-similarity)[:10]
    expected = sorted(nearest, key=lambda row: -match[row])
    assert expected != list(nearest) and expected != list(np.argsort(-match)[:10])
    for top in (3, 10, 25):
        hits = api.search(shop, "shop", "red", top=top).hits
        assert len(hits) == top
        assert [hit.files for hit in hits[:10]] == [[files[row]] for row in expected[:top]]
        np.testing.assert_allclose([hit.score for hit in hits[:10]], match[expected[:top]], 1e-6)


def test_search_finds_what_evaluation_counts_as_found(shop, album):
    lines = [{"image": f"{n}.png", "caption": bundles.COLOURS[n % 3]} for n in range(10, 40)]
    labels = write(album / "labels.jsonl", [line | {"split": "test"} for line in lines])
    dataset = api.add_dataset(shop, "album", labels).dataset
    api.update_index(shop, "shop", dataset.ref)
    bundle = fetch_bundle(shop, find_version(Ledger.of(shop), "shop"))
    scores = score_bundle(shop, bundle, [dataset]).to_pylist()
    scores = {(row["metric"], row["example"]): row["value"] for row in scores}
    captions = {f"album@1/{record.id}": record.caption for record in dataset.records()}
    by_text = {text: api.search(shop, "shop", text).hits for text in bundles.COLOURS}
    named = {f"album@1/{r.id}": ImageStore(shop).read(r.images[0]) for r in dataset.records()}
    assert all((album / h.name).read_bytes() == named[h.records[0]] for h in by_text["red"])
    outcomes = set()
    for record in dataset.records():
        found = [captions[hit.records[0]] for hit in by_text[record.caption]]
        for cutoff in (1, 5, 10):
            score = scores[f"text_to_image_r{cutoff}", f"album/{record.id}"]
            assert score == (record.caption in found[:cutoff])
    for line in lines[:8]:
        best = api.search(shop, "shop", image=album / line["image"]).hits[0]
        [image] = api.search(shop, "shop", None, album / line["image"], 1, similar=True).hits
        outcomes.add(score := scores["image_to_text_r1", image.sha256])
        assert score == (best.caption == line["caption"])
    assert outcomes == {0, 1}


def test_a_file_that_changed_or_went_is_named_and_not_returned(shop, album):
    api.update_index(shop, "shop", album)
    changed, gone, third = (h.files[0] for h in api.search(shop, "shop", "red", top=3).hits)
    Path(changed).write_bytes(original(99))
    Path(gone).unlink()
    done = vlops("-C", shop.root, "search", "shop", "--text", "red")
    assert third in done.stdout and "10 found by shop@1" in done.stdout
    assert all(file in done.stderr and file not in done.stdout for file in (changed, gone))
    similar = api.search(shop, "shop", image=third, top=30)
    assert (similar.hits[0].files, similar.hits[0].score) == ([third], pytest.approx(1))
    assert (len(similar.hits), set(similar.stale)) == (28, {changed, gone})


def test_an_index_is_searched_only_by_the_version_that_made_it(shop, album):
    with pytest.raises(api.UsageError, match="vlops index shop@1 DATA"):
        api.search(shop, "shop", "red")
    api.update_index(shop, "shop", album)
    register(shop, ["photos@1"], working=True)
    done = vlops("-C", shop.root, "search", "shop", "--image", album / "10.png", "--json")
    assert json.loads(done.stdout)["version"] == "shop@1"
    assert "shop@2 has no index, so shop@1 was used" in done.stderr
    with pytest.raises(api.UsageError, match=r"shop@2 has no index.*shop@1"):
        api.search(shop, "shop@2", "red")
    assert api.update_index(shop, "shop", "photos").images == 4
    assert api.update_index(shop, "shop", album).encoded == 30
    assert api.search(shop, "shop", "red").version == "shop@2"
    assert len(api.search(shop, "shop@1", "red", top=99).hits) == 30
    api.remove_index(shop, "shop")
    with pytest.raises(api.UsageError, match="shop@2 has no index"):
        api.remove_index(shop, "shop")


def test_wrong_requests_are_explained(shop, album):
    api.add_dataset(
        shop, "colours", write(album / "a.jsonl", [{"image": "10.png", "caption": "a"}])
    )
    with pytest.raises(api.UsageError, match="serves vqa, and search needs retrieval"):
        api.update_index(shop, bundles.register(shop, tasks=["vqa"]), album)
    api.update_index(shop, "shop", album)
    for arguments, message in (
        ({}, "either --text or --image"),
        ({"text": "red", "image": album / "10.png"}, "either --text or --image"),
        ({"text": "red", "top": 0}, "--top takes"),
        ({"text": " "}, "needs 1 to"),
        ({"image": album / "a.jsonl"}, r"a\.jsonl: not a JPEG"),
    ):
        with pytest.raises(api.VlopsError, match=message):
            api.search(shop, "shop", **arguments)
    assert "its end was cut" in api.search(shop, "shop", "red " * 20).notes[0]
