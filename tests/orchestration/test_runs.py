import json
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
from support import vlops, vlops_json

from vlops import api
from vlops.core import code
from vlops.core.files import read_json, write_json
from vlops.data.scenes import write_scenes


def ran(result):
    return [stage.split("@")[0] for stage, outcome in result.stages.items() if outcome == "ran"]


def stale(project, **options):
    return [stage.split("@")[0] for stage, why in api.preview(project, **options).items() if why]


def test_a_second_run_recomputes_nothing_and_restores_what_was_lost(trained):
    lost = [
        trained.root / "runs/shop/export/bundle",
        *trained.state.glob("remote/store/bundles/*/"),
    ]
    for folder in lost:
        shutil.rmtree(folder)
    with patch("vlops.orchestration.local.cmd_run", side_effect=AssertionError("A process")):
        result = api.run(trained)
    assert (ran(result), result.versions[0].ref) == (["register"], "shop@1")
    assert len(lost) == 2 and all(any(folder.iterdir()) for folder in lost)


def test_a_finetuning_setting_reruns_only_what_depends_on_it(trained):
    change, affected = (
        ["finetune.learning_rate=1e-4"],
        ["finetune", "export", "evaluate", "register"],
    )
    assert stale(trained, changes=change) == affected
    assert stale(trained) == ["register"]
    result = api.run(trained, changes=change)
    assert (ran(result), result.versions[0].ref) == (affected, "shop@2")
    assert "# The models" in (trained.root / "params.yaml").read_text()


def test_one_changed_caption_makes_training_stale(trained):
    labels = trained.root / "scenes/labels.jsonl"
    labels.write_text(labels.read_text().replace('"a ', '"one ', 1))
    api.add_dataset(trained, "photos", labels, replace=True)
    assert api.preview(trained)["pretrain@shop"] == ["data: photos@1 → photos@2"]
    assert "pretrain" not in stale(trained, changes=["pretrain.data=photos@1"])


def test_code_changed_under_a_running_process_makes_only_its_stages_stale(
    trained, tmp_path, monkeypatch
):
    package = shutil.copytree(code.PACKAGE, tmp_path / "vlops", symlinks=True)
    monkeypatch.setattr(code, "PACKAGE", package)
    assert stale(trained) == ["register"]
    (package / "export/graphs.py").write_text("upgraded = True")
    assert stale(trained) == ["export", "evaluate", "register"]


def test_a_second_model_starts_from_the_first(trained):
    settings = ["recipe=albef", "size=tiny", "from=shop@1", "tasks=[vqa]", "pretrain.phases=[]"]
    [version] = api.run(trained, model="child", changes=[*settings, "finetune.steps=2"]).versions
    assert (version.ref, list(version.scores)) == ("child@1", ["vqa"])
    assert list(api.lineage(trained, "child")["parents"]) == ["shop@1"]
    assert stale(trained) == ["register", "register"]


def test_a_parent_of_another_shape_is_refused_before_any_work(trained):
    with pytest.raises(api.UsageError, match="shop@1 has heads 4"):
        api.run(trained, changes=["from=shop@1", "heads=2"])


def test_a_bundle_that_is_scored_anew_shows_the_new_scores(trained):
    assert "pretrain" not in stale(trained, changes="max_labels=5")
    output = vlops("-C", trained.root, "run", "--set", "evaluate.split=val").stdout
    assert "shop@1 on the val split of photos@1" in output


def test_an_unknown_setting_is_refused_and_not_saved(trained):
    before = (trained.root / "params.yaml").read_text()
    error = vlops("-C", trained.root, "run", "--set", "finetune.stpes=3", expect=2).stderr
    assert "Did you mean 'steps'" in error
    assert (trained.root / "params.yaml").read_text() == before


def test_a_task_that_a_model_lists_and_no_draw_trains_is_refused(trained_once):
    with pytest.raises(api.UsageError, match="No draw trains captioning\\."):
        api.preview(trained_once, changes=["tasks=[vqa, captioning]"])


def test_a_failed_contract_stops_the_pipeline_and_keeps_its_report(trained):
    contract = read_json(trained.root / "data_contracts/images.json")
    rule = {"type": "expect_table_row_count_to_be_between", "kwargs": {"min_value": 10**6}}
    write_json(trained.root / "data_contracts/images.json", contract | {"expectations": [rule]})
    error = vlops("-C", trained.root, "run", expect=3).stderr
    assert "validate@shop" in error
    [address] = [
        line.split()[-1] for line in error.splitlines() if line.startswith("The report on")
    ]
    assert trained.store.remote("")[0].size(address) > 0
    assert not list(trained.root.glob("runs/**/.partial-*"))
    assert list(vlops_json("-C", trained.root, "models")["versions"]) == ["shop@1"]


def test_a_remote_refuses_another_ledger(trained):
    (trained.state / "ledger.db").unlink()
    with pytest.raises(api.RefusedError, match=r"register@shop.*another ledger"):
        api.run(trained)


def test_metrics_and_curves_reach_dvc(trained):
    def dvc(*args):
        command = [sys.executable, "-m", "dvc", *args, "--json"]
        return subprocess.run(command, cwd=trained.root, capture_output=True, text=True).stdout

    assert '"accuracy"' in dvc("metrics", "show")
    assert "runs/shop/finetune/curve.json" in json.loads(dvc("plots", "show"))["data"]


def test_the_ir_runs_to_the_same_bundle_and_nothing_reruns_after(trained_once, shared, capsys):
    shutil.copy(trained_once.root / "params.yaml", shared.root)
    api.add_dataset(shared, "photos", write_scenes(shared.root / "scenes", 320))
    result = api.run(shared, on="kfp-local")
    [version] = result.versions
    assert version.bundle == api.lineage(trained_once, "shop@1")["bundle"]
    assert set(result.stages.values()) == {"ran"}
    assert version.provenance["finetune"]["kubeflow_run"]
    assert version.bundle_key in capsys.readouterr().err  # The runner logs each artifact.
    assert ran(api.run(shared)) == ["register"]
