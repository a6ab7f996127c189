import base64
import io
import re
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from release.bundles import add_pictures, picture, register

from vlops.core.errors import UsageError
from vlops.core.records import Record, Region
from vlops.data.datasets import open_dataset
from vlops.evaluation import scores
from vlops.evaluation.showing.captions import check_predictions, write_captions
from vlops.evaluation.showing.report import compare, one_phrase
from vlops.evaluation.versions import evaluate_version, fetch_bundle
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version
from vlops.orchestration.init import init_project
from vlops.orchestration.prediction import predict
from vlops.serving.runtime import Runtime
from vlops.tasks import TASKS

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Its model takes red for blue, and is right about the rest."""
    project = init_project(tmp_path_factory.mktemp("shown") / "shop")
    add_pictures(project, 15, split="test", question=MARKUP)
    register(project, sees=(0, 1, 1), bias=(0, 0, 1))
    return project


def test_a_report_shows_both_ends_and_asks_about_no_others(shop, tmp_path, monkeypatch):
    asked, answer = [], Runtime.answer
    monkeypatch.setattr(Runtime, "answer", lambda r, some: asked.extend(some) or answer(r, some))
    result = evaluate_version(shop, "colours", "colours", report=tmp_path / "out.html")
    page = result.files[0].read_text()
    cases = re.findall(r"said</dt><dd[^>]*>(\w+).*?truth</dt><dd[^>]*>(\w+)", page, re.DOTALL)
    assert cases[:4] == [("blue", "red")] * 4
    assert [said == truth for said, truth in cases[4:]] == [True] * 4
    assert len(asked) == page.count('src="data:image/jpeg') == page.count("src=") == 8
    assert "66.7%" in page and "text_to_image_r1" in page
    assert "<script" not in page and "&lt;script" in page
    assert not list(shop.store.folder.rglob("*.html"))


def test_scoring_tells_of_its_progress_as_requests_are_answered(shop, monkeypatch):
    steps = []

    @contextmanager
    def progress(title, total):
        yield steps.append
        assert sum(steps) == total

    monkeypatch.setattr(scores, "progress", progress)
    monkeypatch.setattr("vlops.tasks.answers.REQUESTS_AT_ONCE", 1)
    bundle = fetch_bundle(shop, find_version(Ledger.of(shop), "colours"))
    table = scores._score(shop, bundle, [open_dataset(shop, "colours")], "test")
    assert steps.count(1) >= 2 * scores.summarize(table)["vqa"]["accuracy"]["count"]


def test_what_cannot_be_shown_is_refused_before_it_is_asked(shop, tmp_path, monkeypatch):
    monkeypatch.delattr(Runtime, "__init__")
    (photo := tmp_path / "a.png").write_bytes(picture("red"))
    for draw, message in ((tmp_path / "out.png", "nothing to draw"), (photo, "would be lost")):
        with pytest.raises(UsageError, match=message):
            predict(shop, "colours", "vqa", [photo], ["Which?"], draw=draw)
    for option, message in (("report", "end in .html"), ("predictions", "none of these tasks")):
        with pytest.raises(UsageError, match=message):
            evaluate_version(shop, "colours", "colours", **{option: tmp_path / "out"})
    with pytest.raises(UsageError, match="is a file"):
        check_predictions(photo / "texts", ["captioning"])
    assert list(tmp_path.iterdir()) == [photo]


def test_a_phrase_s_box_is_drawn_beside_its_own_truth():
    dog, cat = Region((0, 60, 40, 100), spans=((6, 9),)), Region((60, 60, 99, 99), spans=((0, 3),))
    record = Record("a", ("a",), "cat & dog", regions=(dog, cat), size=(100, 100))
    found = [{"box": [0, 20, 40, 40], "words": "cat"}, {"box": [60, 20, 99, 40], "words": "dog"}]
    result = {"regions": [region | {"confidence": 0.1} for region in found]}
    record, texts, result = one_phrase(record, result, 6, 9)
    pictures, said = compare(
        TASKS["grounding"], record, [Image.new("L", (100, 100)).convert("RGB")], texts, result
    )
    assert said["asked"] == ["cat & dog", "dog"]

    def painted_quarters(address):
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))))
        return (pixels.reshape(2, 200, 2, -1).max(axis=(1, 3)) > 100).ravel().tolist()

    assert {name: painted_quarters(address) for name, address in pictures} == {
        "prediction": [False, True, False, False],
        "truth": [False, False, True, False],
    }


def loaded(folder, name):
    """By example, what was said and its references, as the official tools get them."""
    references = COCO(folder / f"{name}_references.json")
    results = references.loadRes(str(folder / f"{name}_results.json"))
    return {
        image["example"]: [
            [a["caption"] for a in one.imgToAnns[n]] for one in (results, references)
        ]
        for n, image in references.imgs.items()
    }


def test_pycocotools_loads_a_photo_s_captions_as_one_example(tmp_path):
    task = TASKS["captioning"]
    [record] = task.merge([Record("a", ("x",), "ein Bär"), Record("b", ("x",), "a bear")])
    write_captions(tmp_path, task, [(record, {"captions": [{"text": "熊"}]})], {"x": "x.jpg"})
    assert loaded(tmp_path, "captioning") == {"a": [["熊"], ["ein Bär", "a bear"]]}
    assert all(file.read_bytes().isascii() for file in tmp_path.iterdir())


def test_explanations_are_filtered_by_their_answers(tmp_path):
    def write(answer):
        records = [
            Record(a, ("x",), None, f"{a}?", (a,), explanations=(f"it is {a}",)) for a in "ab"
        ]
        results = [(r, {"answers": [{"answer": answer, "explanation": ""}]}) for r in records]
        return write_captions(tmp_path, TASKS["explanation"], results, {"x": "x.jpg"})

    assert len(write("b")) == 4
    assert loaded(tmp_path, "explanation") == {"a": [[""], ["it is a"]], "b": [[""], ["it is b"]]}
    assert loaded(tmp_path, "explanation_filtered") == {"b": [[""], ["it is b"]]}
    assert set(write("c")) == set(tmp_path.iterdir())
    assert len(list(tmp_path.iterdir())) == 2
