import json
import subprocess
import sys

import numpy as np
from support import vlops, vlops_json

from vlops import api
from vlops.cli.common import show, table

PHOTO = "scenes/images/0-00000.png"


def test_triton_answers_as_the_bundle_does(trained):
    asks = {"vqa": ["How many shapes are there?"], "retrieval": ["a red circle", "a café"]}
    with api.running_triton(trained, free_ports=True) as server:
        shown = vlops("-C", trained.root, "models", "show", "shop").stdout
        api.promote(trained, "shop@1", "local", "ten steps teach it nothing")
        served, local = (
            {t: api.predict(trained, "shop", t, [trained.root / PHOTO], asks[t], env) for t in asks}
            for env in ("local", None)
        )
    assert served["vqa"]["version"] == "shop@1"
    assert served["vqa"]["answers"][0]["answer"] == local["vqa"]["answers"][0]["answer"]
    np.testing.assert_allclose(served["retrieval"]["match"], local["retrieval"]["match"], atol=1e-4)
    assert f":{server.ports.http}/v2/models/shop" in shown
    assert "promote shop@1 in local" in vlops("-C", trained.root, "audit", "model", "shop").stdout


def test_predict_answers_each_line_and_names_the_bad_ones(trained):
    lines = [{"id": "007", "image": PHOTO, "text": "How many?"}, {"image": "gone.png", "text": "?"}]
    file = trained.root / "asks.jsonl"
    file.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)) + "\r\n{", "utf-8")
    done = vlops("-C", trained.root, "predict", "shop", "--task", "vqa", "--input", file, expect=3)
    good, missing, broken = map(json.loads, done.stdout.splitlines())
    assert (good["id"], good["version"], len(good["answers"])) == ("007", "shop@1", 1)
    assert (missing["line"], "gone.png" in missing["error"], broken["line"]) == (3, True, 4)


def test_users_text_is_printed_as_typed(trained_once):
    ask = ("predict", "shop@1", "--task", "vqa", "--image", PHOTO, "--text", "[/b] :smile:")
    assert "[/b] :smile:" in vlops(*ask, cwd=trained_once.root).stdout


def test_evaluate_and_show_give_the_registered_scores(trained):
    scored = vlops_json("-C", trained.root, "evaluate", "shop@1", "--data", "photos")["scores"]
    shown = vlops_json("-C", trained.root, "models", "show", "shop@1")
    assert scored["vqa"]["accuracy"]["value"] == shown["scores"]["vqa"]["accuracy"]


def test_a_narrow_table_keeps_its_words_whole_and_pads_no_line(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "24")
    show(False, None, table(("task", "metric", "note"), [("retrieval", "image_to_text_r1", "a b")]))
    printed = capsys.readouterr().out
    assert {"retrieval", "image_to_text_r1", "a", "b"} <= set(printed.split())
    assert " \n" not in printed


def test_init_can_be_repeated_and_overwrites_nothing(tmp_path):
    assert vlops_json("init", tmp_path / "My Shop")["models"] == ["my-shop"]
    assert vlops_json("init", tmp_path / "My Shop")["models"] == ["my-shop"]
    assert "no data yet" in vlops("-C", tmp_path / "My Shop", "run", expect=2).stderr
    (tmp_path / "models").mkdir()
    assert "already has models" in vlops("init", tmp_path, expect=2).stderr


def test_the_api_and_the_commands_load_no_torch():
    code = "import sys, vlops.api, vlops.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
