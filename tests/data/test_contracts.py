import shutil
import subprocess
from unittest.mock import patch

import pytest
from data.deliveries import captioned, photo, put_photos, write
from PIL import Image, ImageFilter
from support import require

from vlops.core.errors import RefusedError, UsageError
from vlops.core.files import read_json, write_json
from vlops.data import scenes
from vlops.data.contracts import report_on, validate_dataset
from vlops.data.importing import add_dataset, check_data

MARKUP = '<script>document.title="run"</script><img src=x onerror="alert(1)">'


def failures(checks):
    return {(c["suite"], c["expectation"]): c["examples"] for c in checks if not c["passed"]}


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    """What the contracts find in a file with one of each problem, and its report."""
    folder = tmp_path_factory.mktemp("messy")
    odd = {
        "blank.png": Image.new("RGB", (64, 64), "white"),
        "dark.png": photo(101).point(lambda level: level // 10),
        "blurred.png": photo(102).filter(ImageFilter.GaussianBlur(4)),
        "tiny.png": photo(103, (20, 20)),
        "strip.png": photo(104, (400, 40)),
        "near.jpg": photo(0),
        "same.png": photo(1),
    }
    for name, image in odd.items():
        image.save(folder / name)
    put_photos(folder, *(f"{n}.png" for n in range(12)))
    region = {"box": [10, 10, 50, 50], "spans": [[2, 4]], "mask": [[10, 10, 50, 10, 50, 50]]}
    rows = [
        *({"image": name, "caption": MARKUP} for name in odd),
        *(
            {"image": f"{n}.png", "question": "Which?", "choices": "a|b|c", "answer": "a"}
            for n in range(12)
        ),
        *({"image": f"{n}.png", "label": "cat"} for n in range(12)),
        {"id": "long", "image": "2.png", "caption": "word " * 47},
        {"id": "empty", "image": "./2.png", "caption": "N/A"},
        {"id": "garbled", "image": "2.png", "caption": "cafÃ©"},
        {"id": "cut", "image": "3.png", "caption": "a kitten", "regions": [region]},
        {"id": "rare", "text": "Held out.", "label": "Cat", "split": "test"},
        {"id": "yes", "image": "0.png", "question": "Wet?", "answer": "yes"},
        {"id": "no", "image": "near.jpg", "question": "Wet?", "answer": "no"},
    ]
    review = check_data(write(folder / "labels.jsonl", rows), report=folder / "report.html")
    return failures(review.checks), folder / "report.html"


@pytest.mark.parametrize(
    ("suite", "words", "named"),
    [
        ("images", "blank", ["blank.png"]),
        ("images", "dark", ["dark.png"]),
        ("images", "blurred", ["blurred.png", "blank.png", "dark.png"]),
        ("images", "tiny", ["tiny.png"]),
        ("images", "as long as wide", ["strip.png"]),
        ("images", "same image", ["same.png = 1.png"]),
        ("images", "near copy", ["near.jpg", "0.png"]),
        ("records", "tokenizer", ["record long"]),
        ("records", "placeholders", ["record empty"]),
        ("records", "encoding", ["record garbled"]),
        ("regions", "whole words", ["record cut"]),
        ("classification", "occur in train", ["record rare"]),
        ("classification", "rarer", ["record rare"]),
        ("vqa", "same label", ["record yes", "record no"]),
        ("choice", "positions", ["position_bias"] * 12),
    ],
)
def test_each_problem_is_found_and_nothing_else(messy, suite, words, named):
    [examples] = [found for (s, title), found in messy[0].items() if s == suite and words in title]
    assert len(examples) == len(named)
    assert all(any(name in example for example in examples) for name in named)


def test_the_report_shows_pictures_and_text_as_text_in_a_browser(messy, tmp_path):
    browser = require(shutil.which("chromium"), "chromium")
    offline = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [browser, *offline, f"--user-data-dir={tmp_path}", "--dump-dom", messy[1].as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("<img") == page.count('<img src="data:image/jpeg') > 10
    assert '<rect x="10.0" y="10.0" width="40.0"' in page


def test_clean_data_passes_and_an_edited_contract_stops_it(project, tmp_path):
    file = scenes.write_scenes(tmp_path, 20, tasks=list(scenes.LABELS))
    dataset, report = add_dataset(project, "scenes", file).dataset, tmp_path / "report.html"
    summary = validate_dataset(project, dataset, report)
    suites = {file.stem for file in (project.root / "data_contracts").iterdir()}
    assert {check["suite"] for check in summary["checks"]} == suites
    for suite in suites - {"images"}:
        (project.root / f"data_contracts/{suite}.json").unlink()
    report.unlink()
    suite = read_json(contract := project.root / "data_contracts/images.json")
    suite["expectations"][0]["kwargs"]["min_value"] = 200
    write_json(contract, suite)
    with pytest.raises(RefusedError, match=r"(?s)on each side.*\.png: short_side is 128.*report"):
        validate_dataset(project, dataset, report)
    assert "critical" in report.read_text()
    for wrong, message in [
        ({"kwargs": {"column": "shortside", "min_value": 1}}, "The columns are .*short_side"),
        ({"type": "expect_miracles"}, "not a Great Expectations suite"),
    ]:
        write_json(contract, suite | {"expectations": [suite["expectations"][0] | wrong]})
        with pytest.raises(UsageError, match=message):
            validate_dataset(project, dataset, report)


def test_validate_recalls_what_add_has_found_until_the_contract_changes(project, tmp_path):
    report, file = tmp_path / "report.html", captioned(tmp_path, range(5))
    photo(0).save(tmp_path / "near.jpg")
    add_dataset(project, "shop", write(tmp_path / "a.jsonl", [{"image": "near.jpg", "text": "A"}]))
    add_dataset(project, "shop", file)
    added = add_dataset(project, "shop", captioned(tmp_path, [9]), report=report)
    assert len(failures(added.checks)["images", "No image is a near copy of another"]) == 2

    with patch("great_expectations.get_context", side_effect=LookupError):
        assert [one.summary() for one in report_on(project, added.dataset, report)] == added.checks
        contract = project.root / "data_contracts/images.json"
        contract.write_text(contract.read_text().replace('"min_value": 8', '"min_value": 800'))
        with pytest.raises(LookupError):
            report_on(project, added.dataset, report)


def test_a_large_change_from_the_previous_version_is_noticed(project, tmp_path):
    add_dataset(project, "shop", captioned(tmp_path, range(10), label="cat"))
    file = captioned(tmp_path, range(5), label="dog")
    added = add_dataset(project, "shop", file, replace=True, report=tmp_path / "report.html")
    found = [example for examples in failures(added.checks).values() for example in examples]
    assert {"removed_share is 0.5", "corrected_share is 0.5", "label_shift is 1"} <= set(found)
