"""infra/, judged by a real Kubernetes API server. No pod starts there."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from kubeflow.apiserver import program
from ruamel.yaml import YAML
from services import eventually, free_port, serving

from vlops.core.project import TEMPLATE
from vlops.core.settings import read_yaml

INFRA = TEMPLATE / "infra"
OPERATOR_KINDS = ("ServiceMonitor", "PrometheusRule")


def rendered(overlay):
    program("kubectl")
    text = subprocess.check_output(["sh", INFRA / "kubernetes/render.sh", overlay])
    return list(YAML(typ="safe").load_all(text))


def only(kind, manifests):
    [found] = [one for one in manifests if one["kind"] == kind]
    return found


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_the_manifests_are_valid_and_fit_the_restricted_pod_policy(kubernetes, overlay):
    manifests = [one for one in rendered(overlay) if one["kind"] not in OPERATOR_KINDS]
    done = kubernetes.validate(manifests)
    assert done.returncode == 0, done.stderr
    [triton] = only("Deployment", manifests)["spec"]["template"]["spec"]["containers"]
    assert ("nvidia.com/gpu" in triton["resources"]["limits"]) == (overlay == "gpu")
    assert triton["image"].endswith("-gpu") == (overlay == "gpu")
    del triton["securityContext"]
    assert "PodSecurity" in kubernetes.validate(manifests).stderr


def test_the_monitor_and_the_rules_fit_the_operators_definitions(kubernetes):
    kubernetes.define(*(f"monitoring.coreos.com_{kind.lower()}s" for kind in OPERATOR_KINDS))
    monitor, rules = (only(kind, rendered("gpu")) for kind in OPERATOR_KINDS)
    assert rules["spec"] == read_yaml(INFRA / "prometheus/rules.yml")
    done = kubernetes.validate([monitor, rules])
    assert done.returncode == 0, done.stderr
    monitor["spec"]["endpoints"][0]["prot"] = "http"
    assert "unknown field" in kubernetes.validate([monitor]).stderr


def test_the_watcher_may_start_runs_and_little_else(kubernetes):
    roles = [one for one in rendered("cpu") if one["kind"].startswith("Role")]
    kubernetes.kubectl("apply -f -", roles).check_returncode()

    may = kubernetes.may
    runs = ("runs", "pipelines.kubeflow.org")
    eventually(lambda: may("vlops-watcher", "create", *runs))
    assert not may("vlops-watcher", "create", *runs, "others")
    assert not may("vlops-watcher", "delete", *runs)
    assert not may("vlops-watcher", "get", "secrets")
    assert not may("triton", "create", *runs)


def test_a_replicas_command_starts_a_triton_that_answers_its_probes(tmp_path, monkeypatch):
    manifests = rendered("cpu")
    [triton] = only("Deployment", manifests)["spec"]["template"]["spec"]["containers"]
    settings = YAML(typ="safe").load(only("ConfigMap", manifests)["data"]["environments.yaml"])
    ports = {port["name"].replace("-", "_"): free_port() for port in triton["ports"]}
    settings["prod"] |= {"host": "127.0.0.1", "ports": ports, "repository": "models"}
    settings["prod"]["service"] = f"127.0.0.1:{ports['grpc']}"
    (tmp_path / "environments.yaml").write_text(json.dumps(settings))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("VLOPS_ADMIN_KEY", "a-key")

    def passes(probe):
        asked = triton[probe]["httpGet"]
        url = f"http://127.0.0.1:{ports[asked['port']]}{asked['path']}"
        with suppress(OSError), urllib.request.urlopen(url) as response:
            return response.status == 200

    with serving(triton["command"], lambda: passes("startupProbe"), cwd=tmp_path):
        assert passes("readinessProbe") and passes("livenessProbe")


def test_the_compose_file_is_valid(project, monkeypatch):
    monkeypatch.setenv("OWNER", "1000:1000")
    file = project.root / "infra/compose.yaml"
    text = subprocess.check_output([program("docker-compose"), "-f", file, "config"])
    for service in YAML(typ="safe").load(text)["services"].values():
        assert service["volumes"][0]["source"] == str(project.root)
