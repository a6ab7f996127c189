"""Tasks in empty folders, sharing only S3 and PostgreSQL."""

import json
import logging
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import certifi
import pytest
from ruamel.yaml import YAML
from support import vlops

from vlops.core.code import PACKAGE, PARTS
from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.core.files import read_json, write_json
from vlops.core.project import Project
from vlops.core.settings import read_yaml
from vlops.data.importing import add_dataset
from vlops.data.scenes import write_scenes
from vlops.orchestration.kubeflow import compile_pipeline, run_with_local_runner
from vlops.orchestration.local import dvc_repo
from vlops.orchestration.results import Results
from vlops.orchestration.reuse import find_result, push_result
from vlops.orchestration.snapshots import (
    opened_snapshot,
    remote_settings,
    remote_url,
    take_snapshot,
)
from vlops.orchestration.tasks import run_task, start_run


def start(project, run, snapshot=None, newest_data=False, changes=""):
    """Returns a function that runs one of the run's tasks."""
    remote = remote_url(project)
    settled = start_run(run, remote, snapshot or take_snapshot(project), newest_data, changes)
    return lambda stage, **options: run_task(stage, run, remote, settled, **options)


def train(project, run, **options):
    task = start(project, run, **options)
    task("plan")
    return task("train")


def weights(project, run):
    Results(project, run).fetch()
    return (project.root / "runs/weights/bulk").read_text()


def test_a_result_is_reused_without_a_download_unless_it_is_incomplete(toy, caplog):
    assert train(toy, "first").outcome == "ran"
    task = start(toy, "second")
    task("plan")
    Results(toy, "first").lock()
    remote, store = toy.store.remote("")
    objects = store.replace("store/", "files/md5")
    md5 = read_yaml(toy.root / "dvc.lock")["stages"]["train"]["outs"][1]["md5"]
    [bulk] = [file["md5"] for file in json.loads(remote.cat(f"{objects}/{md5[:2]}/{md5[2:]}"))]

    with caplog.at_level(logging.INFO, "werkzeug"):
        shown = task("train", compute=False)
    assert (shown.outcome, shown.metrics) == ("reused", {"vqa.accuracy": 0.5})
    about_bulk = [line for line in caplog.messages if bulk[2:] in line]
    assert about_bulk and not any("GET" in line and "list-type" not in line for line in about_bulk)

    remote.rm(f"{objects}/{bulk[:2]}/{bulk[2:]}")
    task = start(toy, "third")
    task("plan")
    assert task("train", compute=False).outcome == "missing"
    assert task("train").outcome == "ran"
    assert "albef" in weights(toy, "third")


def test_changed_code_reruns_only_the_tasks_that_it_decides(shop, tmp_path, monkeypatch):
    stages = {"plan": read_yaml(shop.root / "dvc.yaml")["stages"]["plan"]}
    stages["plan"]["do"]["cmd"] = f"{sys.executable} -m vlops stage plan shop"
    for name in ("pretrain", "export"):
        plan = f"runs/shop/plan/{name}.json"
        stages[name] = {"cmd": f"cp {plan} {name}", "deps": [plan], "outs": [name]}
    write_json(shop.root / "dvc.yaml", {"stages": stages})
    code = shutil.copytree(PACKAGE, tmp_path / "src/vlops")
    monkeypatch.setenv("PYTHONPATH", str(code.parent))

    def outcomes(run):
        task = start(shop, run)
        return [task(stage).outcome for stage in ("plan@shop", "pretrain", "export")]

    assert outcomes("before") == ["ran", "ran", "ran"]
    with (code / "export/bundle.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert outcomes("after") == ["ran", "reused", "ran"]


def test_training_can_be_resumed_until_its_result_is_on_the_remote(project):
    folder, facts = "runs/shop/pretrain", json.dumps({"snapshots": "resume/run"})
    command = f"mkdir -p {folder} && echo '{facts}' > {folder}/provenance.json"
    stage = {"foreach": ["shop"], "do": {"cmd": command, "outs": [folder]}}
    write_json(project.root / "dvc.yaml", {"stages": {"pretrain": stage}})
    with project.store.writing(key := "resume/run/0/10") as draft:
        draft.touch()
    task, (remote, address) = start(project, "run"), project.store.remote(key)
    with (
        patch("vlops.orchestration.tasks.push_result", side_effect=OSError),
        pytest.raises(OSError),
    ):
        task("pretrain@shop")
    assert remote.exists(address)
    assert task("pretrain@shop").outcome == "ran" and not remote.exists(address)


def test_tasks_write_with_the_remotes_encryption(toy, tmp_path, monkeypatch):
    config = toy.root / ".dvc/config"
    plain = config.read_text()

    def variables(options):
        config.write_text(plain + options)
        compile_pipeline(toy, tmp_path / "ir.yaml")
        ir, _ = YAML(typ="safe").load_all(tmp_path / "ir.yaml")
        task, *_ = ir["deploymentSpec"]["executors"].values()
        return {one["name"]: one["value"] for one in task["container"]["env"]}

    options = "sse = aws:kms\nsse_kms_key_id = ours\nssl_verify = false\nsession_token = hush\n"
    for name, value in variables(options).items():
        assert "hush" not in value
        monkeypatch.setenv(name, value)
    with opened_snapshot(remote_url(toy), take_snapshot(toy)) as copy:
        assert remote_settings(copy)["ssl_verify"] is False
        with copy.store.writing("weights") as draft:
            draft.touch()
    remote, address = toy.store.remote("weights")
    bucket, key, _ = remote.split_path(address)
    assert remote.call_s3("head_object", Bucket=bucket, Key=key)["SSEKMSKeyId"] == "ours"

    assert variables(f"ssl_verify = {certifi.where()}")["AWS_CA_BUNDLE"] == certifi.where()
    with pytest.raises(UsageError, match="sse_customer_key"):
        variables("sse_customer_key = aHVzaA==")


def test_a_scheduled_run_takes_the_newest_data(toy, tmp_path):
    snapshot = take_snapshot(toy)
    stale = Project(shutil.copytree(toy.root, tmp_path / "clone"))
    add_dataset(toy, "photos", write_scenes(tmp_path / "more", 3, seed=1))
    for run, newest_data in (("pinned", False), ("newest", True)):
        assert train(toy, run, snapshot=snapshot, newest_data=newest_data).outcome == "ran"
        assert ("photos/2.json" in weights(toy, run)) == newest_data

    add_dataset(stale, "others", write_scenes(tmp_path / "others", 3, seed=2))
    with pytest.raises(RefusedError, match="photos@2 was added in another clone"):
        start(toy, "behind", snapshot, newest_data=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("seed=1", "starts with its model"),
        ("shp.seed=1", "Did you mean"),
        ("a='", "cannot be read"),
    ],
)
def test_wrong_changes_are_refused_at_the_start(toy, changes, message):
    with pytest.raises(UsageError, match=message):
        start(toy, "wrong", changes=changes)
    assert isinstance(Results(toy, "wrong").failures()["start"], UsageError)


def test_a_run_with_another_ledger_or_no_id_stops_at_the_start(toy, tmp_path, monkeypatch):
    with pytest.raises(VlopsError, match="Upgrade Kubeflow"):
        start(toy, "{{$.pipeline_job_uuid}}")
    start(toy, "first")
    monkeypatch.setenv("VLOPS_LEDGER", f"sqlite:///{tmp_path}/other.db")
    with pytest.raises(RefusedError, match="another ledger"):
        start(toy, "second")


def test_a_task_whose_image_has_other_code_computes_nothing(toy, monkeypatch):
    task = start(toy, "mixed")
    monkeypatch.setitem(PARTS, "training", ("training/loop.py",))
    with pytest.raises(RefusedError, match="another vlops"):
        task("plan")


def test_a_failed_task_keeps_its_stages_own_reason(shop):
    with pytest.raises(UsageError):
        start(shop, "wrong", changes="shop.sead=1")("plan@shop")
    assert "Did you mean 'seed'" in str(Results(shop, "wrong").failures()["plan@shop"])


def test_a_snapshot_has_the_files_byte_for_byte_and_no_litter(shop):
    (shop.root / "models/.DS_Store").write_bytes(b"\xff\x00")
    contract = Path("data_contracts/images.json")
    windows = (shop.root / contract).read_bytes().replace(b"\n", b"\r\n")
    (shop.root / contract).write_bytes(windows)
    with opened_snapshot(remote_url(shop), take_snapshot(shop)) as copy:
        assert (copy.root / contract).read_bytes() == windows
        assert read_json(copy.root / "datasets/photos/1.json")["digest"]


def test_a_refusal_in_a_task_is_the_runs(project):
    (project.root / "dvc.yaml").write_text("stages: {check: {cmd: exit 3}}")
    with pytest.raises(RefusedError, match="check"):
        run_with_local_runner(project, ["check"])


def test_each_task_has_its_resources_retries_and_secrets(shop, tmp_path, s3_server, empty_database):
    (shop.root / "kubeflow.yaml").write_text("{gpu_image: 'gpu:1', secret: keys}")
    prod = {"service": "triton:8001", "repository": "s3://models", "automatic": True}
    (shop.root / "environments.yaml").write_text(json.dumps({"prod": prod}))
    vlops("-C", shop.root, "pipeline", "compile", "-o", tmp_path / "ir.yaml", "--image", "cpu:1")
    text = (tmp_path / "ir.yaml").read_text()
    assert not any(secret in text for secret in ("dummy-", empty_database, "pip install"))
    ir, platforms = YAML(typ="safe").load_all(text)
    pods = platforms["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert set(ir["root"]["inputDefinitions"]["parameters"]) == {
        "newest_data",
        "changes",
        "snapshot",
    }

    on_gpus, with_admin_key, artifacts = set(), set(), {}
    for graph in (ir["root"], *ir["components"].values()):
        for task in graph.get("dag", {}).get("tasks", {}).values():
            assert not task.get("cachingOptions")
            name, component = (
                task["taskInfo"]["name"],
                ir["components"][task["componentRef"]["name"]],
            )
            if not (label := component.get("executorLabel")):
                continue
            container, pod = ir["deploymentSpec"]["executors"][label]["container"], pods[label]
            keys = {key["envVar"] for secret in pod["secretAsEnv"] for key in secret["keyToEnv"]}
            assert {"VLOPS_LEDGER", "AWS_SECRET_ACCESS_KEY"} <= keys
            assert {"name": "AWS_ENDPOINT_URL", "value": s3_server} in container["env"]
            assert task["retryPolicy"]["maxRetryCount"] == 2
            assert task["retryPolicy"]["backoffMaxDuration"] == f"{30 * 24 * 3600}s"
            assert container["resources"]["resourceMemoryLimit"]
            [shm] = pod["emptyDirMounts"]
            assert (shm["mountPath"], shm["medium"]) == ("/dev/shm", "Memory") and shm["sizeLimit"]
            has_gpu = "accelerator" in container["resources"]
            assert container["image"] == ("gpu:1" if has_gpu else "cpu:1")
            assert ("tolerations" in pod) == has_gpu
            on_gpus |= {name} if has_gpu else set()
            with_admin_key |= {name} if "VLOPS_ADMIN_KEY" in keys else set()
            for artifact in component["outputDefinitions"].get("artifacts", {}).values():
                artifacts[name] = artifact["artifactType"]["schemaTitle"]
    assert on_gpus == {"extract@shop", "pretrain@shop", "finetune@shop"}
    assert with_admin_key == {"release"}
    shown = [artifacts[f"{stage}@shop"] for stage in ("validate", "evaluate", "register")]
    assert shown == ["system.HTML", "system.Metrics", "system.Model"]


def test_a_misspelt_resource_is_refused(shop, tmp_path):
    stages = shop.root / "dvc.yaml"
    stages.write_text(stages.read_text().replace("gpus:", "gpu:"))
    with pytest.raises(UsageError, match="Did you mean 'gpus'"):
        compile_pipeline(shop, tmp_path / "ir.yaml")


def test_missing_credentials_are_explained(shared, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    done = vlops("-C", shared.root, "pipeline", "compile", "-o", tmp_path / "ir.yaml", expect=1)
    assert "credentials" in done.stderr


def test_the_real_stages_results_are_found_by_their_digests(trained):
    with dvc_repo(trained) as repo:
        push_result(repo, "plan@shop")
        for stage in ("validate", "extract", "pretrain", "finetune", "export", "evaluate"):
            push_result(repo, name := f"{stage}@shop")
            assert find_result(repo, name) == read_yaml(trained.root / "dvc.lock")["stages"][name]
