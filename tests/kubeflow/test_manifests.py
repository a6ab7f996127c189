"""infra/, judged by a real Kubernetes API server. No pod starts there."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from kubeflow.specs import read_spec
from ruamel.yaml import YAML
from services import free_port, serving
from support import require

from vlops.core.project import TEMPLATE
from vlops.core.settings import read_yaml

INFRA = TEMPLATE / "infra"
OPERATOR_KINDS = ("ServiceMonitor", "PrometheusRule")


def program(name):
    return require(shutil.which(name), name)


def rendered(overlay):
    program("kubectl")
    text = subprocess.check_output(["sh", INFRA / "kubernetes/render.sh", overlay])
    return list(YAML(typ="safe").load_all(text))


def only(kind, manifests):
    [found] = [one for one in manifests if one["kind"] == kind]
    return found


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text("a-token,admin,1,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key"], check=True)
    etcd = f"""{program("etcd")} --data-dir=etcd --unsafe-no-fsync --listen-peer-urls={peers}
        --listen-client-urls={clients} --advertise-client-urls={clients}"""
    server = f"""{program("kube-apiserver")} --etcd-servers={clients} --cert-dir=.
        --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file=tokens --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer=vlops"""
    client = f"""{program("kubectl")} --kubeconfig={os.devnull} --server=https://127.0.0.1:{port}
        --token=a-token --certificate-authority=apiserver.crt --cache-dir=cache --namespace=team"""

    def call(arguments, manifests=()):
        text = "\n".join(map(json.dumps, manifests))
        command = [*client.split(), *arguments.split()]
        return subprocess.run(command, input=text, capture_output=True, text=True, cwd=folder)

    def is_ready():
        return call("get --raw /readyz").returncode == 0

    with (
        serving(etcd.split(), lambda: True, cwd=folder),
        serving(server.split(), is_ready, cwd=folder),
    ):
        call("create namespace team").check_returncode()
        call("label namespace team pod-security.kubernetes.io/warn=restricted")
        yield call


def validate(kubectl, manifests):
    return kubectl("apply --dry-run=server --validate=strict --warnings-as-errors -f -", manifests)


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_the_manifests_are_valid_and_fit_the_restricted_pod_policy(kubectl, overlay):
    manifests = [one for one in rendered(overlay) if one["kind"] not in OPERATOR_KINDS]
    done = validate(kubectl, manifests)
    assert done.returncode == 0, done.stderr
    [triton] = only("Deployment", manifests)["spec"]["template"]["spec"]["containers"]
    assert ("nvidia.com/gpu" in triton["resources"]["limits"]) == (overlay == "gpu")
    assert triton["image"].endswith("-gpu") == (overlay == "gpu")
    del triton["securityContext"]
    assert "PodSecurity" in validate(kubectl, manifests).stderr


def test_the_monitor_and_the_rules_fit_the_operators_definitions(kubectl):
    for kind in OPERATOR_KINDS:
        if not (definition := read_spec(f"crds/monitoring.coreos.com_{kind.lower()}s.yaml")):
            pytest.skip("$VLOPS_SPECS is not set")
        kubectl("create -f -", [YAML(typ="safe").load(definition)]).check_returncode()
    kubectl("wait crd --all --for condition=established").check_returncode()
    monitor, rules = (only(kind, rendered("gpu")) for kind in OPERATOR_KINDS)
    assert rules["spec"] == read_yaml(INFRA / "prometheus/rules.yml")
    done = validate(kubectl, [monitor, rules])
    assert done.returncode == 0, done.stderr
    monitor["spec"]["endpoints"][0]["prot"] = "http"
    assert "unknown field" in validate(kubectl, [monitor]).stderr


def test_the_watcher_may_start_runs_and_little_else(kubectl):
    roles = [one for one in rendered("cpu") if one["kind"].startswith("Role")]
    kubectl("apply -f -", roles).check_returncode()

    def may(account, verb, resource, group="", namespace="team"):
        asked = {"verb": verb, "resource": resource, "group": group, "namespace": namespace}
        spec = {"user": f"system:serviceaccount:team:{account}", "resourceAttributes": asked}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        answer = kubectl("create -o json -f -", [review | {"spec": spec}]).stdout
        return json.loads(answer)["status"]["allowed"]

    runs = ("runs", "pipelines.kubeflow.org")
    assert may("vlops-watcher", "create", *runs)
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
