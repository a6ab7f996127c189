import re
import shutil
import subprocess
from pathlib import Path

import pytest
from audit.histories import facts
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from support import require, vlops, vlops_json

from vlops import api
from vlops.core.files import read_json
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import add_version, ancestry, find_version
from vlops.release.state import State, write_state


def test_a_trained_version_shows_its_whole_chain(trained):
    chain = api.lineage(trained, "shop")
    assert chain["datasets"]["photos@1"]["used_to"] == ["pretrain", "finetune", "evaluate"]
    assert chain["datasets"]["photos@1"]["checks"] > 10
    assert trained.store.names(f"features/{chain['features']['encoder']}")
    assert chain["stages"]["finetune"]["steps"] == chain["recipe"]["finetune"][0]["steps"] == 10
    assert chain["source"] == {"commit": None, "dirty": True}
    assert "torch" in vlops("-C", trained.root, "audit", "model", "shop@1").stdout


def test_parents_waivers_and_releases_are_in_the_chain(shop):
    chain = api.lineage(shop, "shop@2")
    assert chain["parents"]["shop@1"]["trained_on"] == ["photos@1"]
    assert "waiver" in chain["decisions"][0]["summary"]
    assert [(one["environment"], one["end"]) for one in chain["served"]] == [("local", None)]
    assert api.lineage(shop, "shop@1")["served"][0]["end"] == chain["served"][0]["start"]
    for action in ("rollback", "resume"):
        write_state(Ledger.of(shop), "local", "shop", State(live=1, barred=[2]), action, version=1)
    assert api.lineage(shop, "shop@2")["decisions"][-1]["summary"] == "rollback to shop@1 in local"


def test_a_long_line_of_parents_is_followed_to_its_end(project):
    ledger, recorded = Ledger.of(project), {"datasets": {}, "scores": {}, "provenance": {}}
    with ledger.locked():
        for n in range(1, 1201):
            parent = f"shop@{n - 1}" if n > 1 else None
            body = {"number": n, "bundle": "", "checkpoint": "", "parent": parent}
            ledger.append("version", "shop", body | recorded)
    assert len(ancestry(ledger, find_version(ledger, "shop"))) == 1200
    for number in (0, 1201):
        with pytest.raises(api.UsageError, match="newest version is shop@1200"):
            find_version(ledger, f"shop@{number}")


def test_a_diff_names_the_causes_and_nothing_else(shop):
    recorded = facts(shop, ["photos@2"], evaluate=["photos@1"])
    recorded["provenance"]["register"]["plan"]["recipe"]["seed"] = 7
    recorded["provenance"]["export"]["libraries"] = {"python": "3.11.7", "torch": "3"}
    recorded["scores"]["vqa"]["accuracy"] = 0.8
    add_version(Ledger.of(shop), "shop", "new", checkpoint="new", **recorded)
    found = api.compare_versions(shop, "shop@1", "shop@4")
    assert found.causes == {
        "data.finetune": ("photos@1", "photos@2"),
        "recipe.seed": (0, 7),
        "stages.export.libraries.torch": ("2.14.1+cpu", "3"),
    }
    assert found.records == {"finetune": {"added": 1, "corrected": 0, "removed": 0}}
    assert (found.scores, found.same_test_data) == ({"vqa.accuracy": (0.9, 0.8)}, True)
    assert "different data" in vlops("-C", shop.root, "audit", "diff", "shop@1", "shop@2").stdout


def test_the_report_draws_and_keeps_text_as_text_in_a_browser(shop, tmp_path):
    page, card, _ = api.write_reports(shop, "shop@2", tmp_path)
    assert r"\<script\>alert(1)\</script\> \| \[a\](b) \# title" in card.read_text()
    browser = require(shutil.which("chromium"), "chromium")
    offline = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [browser, *offline, f"--user-data-dir={tmp_path}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "&lt;script&gt;" in dom
    assert not re.search(r"<script|\b(src|href)=|url\(", dom)
    boxes = re.findall(r"<g [^>]*><title>(.*?)</title>", dom)
    assert boxes == ["clean@1", "public/backbone", "shop@1", "finetune", "shop@2", "local"]
    assert '133.3,0.0 266.7,90.0 400.0,120.0 "></polyline>' in dom
    assert dom.count('<span class="live"') == 2


@pytest.mark.parametrize(("fixture", "dataset"), [("shop", "clean@1"), ("trained", "photos@1")])
def test_the_bill_of_materials_passes_its_schema(request, tmp_path, fixture, dataset):
    project = request.getfixturevalue(fixture)
    files = vlops_json("-C", project.root, "audit", "report", "-o", tmp_path / "papers")
    bom = Path(files[-1])
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(bom.read_text()) is None
    assert f"data:{dataset}" in read_json(bom)["dependencies"][0]["dependsOn"]
