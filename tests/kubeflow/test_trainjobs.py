"""TrainJobs on a real API server, with the rights of infra/. The tests act as Trainer."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from kubernetes.config import incluster_config
from ruamel.yaml import YAML
from services import eventually, free_port

from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.core.project import TEMPLATE
from vlops.core.settings import read_yaml
from vlops.orchestration import outages, trainjobs
from vlops.orchestration.kubeflow import compile_pipeline
from vlops.orchestration.results import Results
from vlops.orchestration.snapshots import remote_url, take_snapshot
from vlops.orchestration.tasks import run_on_nodes, run_task

MANIFESTS = list(YAML(typ="safe").load_all(TEMPLATE / "infra/kubernetes/trainer.yaml"))
STAGE, GROUP = "pretrain@shop", "trainer.kubeflow.org"


@pytest.fixture(scope="module")
def trainer(kubernetes):
    kubernetes.define(f"{GROUP}_trainjobs", f"{GROUP}_trainingruntimes")
    done = kubernetes.kubectl("apply --validate=strict --warnings-as-errors -f -", MANIFESTS)
    assert done.returncode == 0, done.stderr
    eventually(lambda: kubernetes.may("default-editor", "create", "trainjobs", GROUP))
    return kubernetes


@pytest.fixture
def pod(trainer, tmp_path, monkeypatch):
    """Makes this process a task's pod. Returns what is to happen between its looks at the job."""
    (token := tmp_path / "token").write_text("tasks-token")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", token)
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", trainer.folder / "apiserver.crt")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(trainer.port))
    for field, value in {"NAME": "task", "UID": "1234", "NAMESPACE": "team"}.items():
        monkeypatch.setenv(f"VLOPS_POD_{field}", value)
    events = []
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda _: events.pop(0)()})
    monkeypatch.setattr(outages, "time", clock)
    yield events
    trainer.kubectl("delete trainjobs --all")


def jobs(trainer):
    return json.loads(trainer.kubectl("get trainjobs -o json").stdout)["items"]


def end(trainer, kind, message=""):
    [job] = jobs(trainer)
    condition = {"type": kind, "status": "True", "reason": kind, "message": message}
    job["status"] = {"conditions": [condition | {"lastTransitionTime": "2030-01-01T00:00:00Z"}]}
    trainer.kubectl("replace --subresource status -f -", [job]).check_returncode()


def compiled_job(project, **resources):
    """Cuts dvc.yaml down to `plan` and `pretrain`, and returns the job that the IR has for that."""
    stages = read_yaml(project.root / "dvc.yaml")["stages"]
    stages["pretrain"]["do"]["meta"]["resources"] |= resources
    stages["pretrain"]["do"]["deps"].pop()
    kept = {name: stages[name] for name in ("plan", "pretrain")}
    (project.root / "dvc.yaml").write_text(json.dumps({"stages": kept}))
    model = {"recipe": "albef", "size": "tiny", "pretrain": {"steps": 2}}
    (project.root / "params.yaml").write_text(json.dumps({"models": {"shop": model}}))
    compile_pipeline(project, ir := project.root / "ir.yaml")
    pipeline, _ = YAML(typ="safe").load_all(ir)
    assert "accelerator" not in str(pipeline["deploymentSpec"])
    job = pipeline["root"]["dag"]["tasks"]["pretrain-shop"]["inputs"]["parameters"]["job"]
    return job["runtimeValue"]["constant"]


def test_the_role_allows_three_verbs_and_a_node_fits_the_restricted_policy(trainer):
    may = partial(trainer.may, "default-editor")
    assert not may("patch", "trainjobs", GROUP) and not may("create", "trainjobs", GROUP, "others")
    assert not may("create", "trainingruntimes", GROUP) and not may("create", "pods")
    [nodes] = MANIFESTS[-1]["spec"]["template"]["spec"]["replicatedJobs"]
    job = nodes["template"] | {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}}
    done = trainer.validate([job])
    assert done.returncode == 0, done.stderr


def test_two_nodes_train_and_a_repeat_starts_no_job(shop, trainer, pod):
    job, where = compiled_job(shop, nodes=2), ("run", remote_url(shop), take_snapshot(shop))

    def start_nodes():
        asked = jobs(trainer)[0]["spec"]["trainer"]
        variables = os.environ | {
            one["name"]: one["value"] for one in asked["env"] if "value" in one
        }
        variables |= {"PET_NNODES": str(asked["numNodes"]), "PET_MASTER_ADDR": "127.0.0.1"}
        variables |= {"PET_MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", *asked["command"]]
        nodes = [subprocess.Popen(command, env=variables | {"PET_NODE_RANK": n}) for n in "01"]
        assert [node.wait() for node in nodes] == [0, 0]
        end(trainer, "Complete")

    run_task("plan@shop", *where)
    pod.append(start_nodes)
    shown = run_on_nodes(STAGE, *where, job)
    assert (shown.outcome, shown.metrics["steps"], shown.provenance["processes"]) == ("ran", 2, 2)
    trainer.kubectl("delete trainjobs --all")
    assert run_on_nodes(STAGE, *where, job).outcome == "reused" and not jobs(trainer)


def test_a_job_is_followed_to_its_end_and_removed_when_cancelled(
    project, trainer, pod, monkeypatch
):
    (project.root / "kubeflow.yaml").write_text("{gpu_image: 'gpu:1', secret: keys}")
    spec, results = json.loads(compiled_job(project, nodes=3, gpus=8)), Results(project, "run")

    def attempt(*events, raises=VlopsError, match=None):
        pod.extend(events)
        with pytest.raises(raises, match=match):
            trainjobs.run_train_job(results, STAGE, spec, ["vlops"])

    attempt(lambda: None, lambda: end(trainer, "Failed", "evicted"), match="failed: evicted")
    [first] = jobs(trainer)
    asked = first["spec"]["trainer"]
    assert (asked["image"], asked["numNodes"], asked["numProcPerNode"]) == ("gpu:1", 3, 8)
    assert asked["resourcesPerNode"]["limits"] == {"memory": "16Gi", "nvidia.com/gpu": 8}
    [patch] = first["spec"]["runtimePatches"]
    [nodes] = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    [shm] = nodes["template"]["spec"]["template"]["spec"]["volumes"]
    assert (nodes["name"], shm["name"], shm["emptyDir"]["sizeLimit"]) == ("node", "shm", "2Gi")
    variables = {one.pop("name"): one for one in asked["env"]}
    assert variables["VLOPS_PROCESSES"] == {"value": "8"}
    assert variables["VLOPS_LEDGER"]["valueFrom"]["secretKeyRef"]["name"] == "keys"
    assert first["metadata"]["ownerReferences"][0]["uid"] == "1234"
    assert first["spec"]["runtimeRef"]["name"] == MANIFESTS[-1]["metadata"]["name"]

    # A retry replaces that job, so `end` finds only one.
    results.add_failure(STAGE, RefusedError("No labels."))
    attempt(lambda: end(trainer, "Failed"), raises=RefusedError, match="No labels")
    attempt(lambda: trainer.kubectl("delete trainjobs --all"), match="removed before it ended")
    attempt(Mock(side_effect=KeyboardInterrupt), raises=KeyboardInterrupt)
    assert not jobs(trainer)

    spec["trainer"]["numNoeds"] = 2
    attempt(match="unknown field")
    monkeypatch.setenv("VLOPS_POD_NAMESPACE", "others")
    attempt(match="(?s)403.*trainer.yaml")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(free_port()))
    attempt(match="does not answer")


def test_a_job_outlasts_an_outage_of_the_remote_or_of_kubernetes(monkeypatch):
    monkeypatch.setattr(trainjobs, "SECONDS_BETWEEN_LOOKS", 0)
    jobs, results = Mock(), Mock()
    monkeypatch.setattr(trainjobs, "TrainJobs", lambda: jobs)
    jobs.ending.side_effect = [None, outages.UnreachableError(), {"type": "Complete"}]
    results.followed.return_value = None
    results.follow.side_effect = [None, None, OSError("Slow down"), None]
    trainjobs.run_train_job(results, STAGE, {"trainer": {}}, ["vlops"])
    assert results.follow.call_count == 4 and not jobs.remove.called


def test_a_node_stops_once_its_job_is_not_followed(project, monkeypatch):
    monkeypatch.setattr(trainjobs, "SECONDS_BETWEEN_LOOKS", 0.01)
    (results := Results(project, "run")).follow(STAGE, "ours")

    def is_stopped(job, seconds):
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with trainjobs.while_followed(results, STAGE, job):
                time.sleep(seconds)
        except KeyboardInterrupt:
            return True
        finally:
            signal.signal(signal.SIGTERM, before)

    assert not is_stopped("ours", 0.2) and is_stopped("an-earlier-one", 30)
    monkeypatch.setattr(trainjobs, "LONGEST_SILENCE", 0.1)
    assert is_stopped("ours", 30)


def test_other_stages_refuse_several_nodes(project):
    stages = project.root / "dvc.yaml"
    stages.write_text(stages.read_text().replace("{cpus: 2,", "{nodes: 2, cpus: 2,"))
    with pytest.raises(UsageError, match="cannot use several `nodes`"):
        compile_pipeline(project, project.root / "ir.yaml")


@pytest.mark.parametrize("stage", ["extract", "pretrain"])
def test_a_pipeline_that_would_ignore_nodes_is_refused(project, stage):
    stages = {stage: {"cmd": "ls", "meta": {"resources": {"nodes": 4}}}}
    (project.root / "dvc.yaml").write_text(json.dumps({"stages": stages}))
    assert compile_pipeline(project, project.root / "ir.yaml") == [stage]
    retrain = project.root / "pipelines/retrain.py"
    retrain.write_text(retrain.read_text().replace("resources[stage]", "Resources()"))
    with pytest.raises(UsageError, match="would run it on one"):
        compile_pipeline(project, project.root / "ir.yaml")
