"""A real Kubernetes API server with the namespace `team`. No controller runs, so no pod starts."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from kubeflow.specs import read_spec
from ruamel.yaml import YAML
from services import eventually, free_port, serving
from support import require

TOKENS = """\
a-token,admin,1,system:masters
tasks-token,system:serviceaccount:team:default-editor,2
"""


def program(name):
    return require(shutil.which(name), name)


@dataclass
class ApiServer:
    folder: Path
    port: int

    def kubectl(self, arguments, manifests=()):
        command = f"""{program("kubectl")} --kubeconfig={os.devnull} --token=a-token
            --server=https://127.0.0.1:{self.port} --certificate-authority=apiserver.crt
            --cache-dir=cache --namespace=team {arguments}""".split()
        text = "\n".join(map(json.dumps, manifests))
        return subprocess.run(command, input=text, capture_output=True, text=True, cwd=self.folder)

    def validate(self, manifests):
        strictly = "--dry-run=server --validate=strict --warnings-as-errors"
        return self.kubectl(f"apply {strictly} -f -", manifests)

    def define(self, *kinds):
        for kind in kinds:
            if not (definition := read_spec(f"crds/{kind}.yaml")):
                pytest.skip("$VLOPS_SPECS is not set")
            self.kubectl("create -f -", [YAML(typ="safe").load(definition)]).check_returncode()
        # `kubectl wait` gives up on a definition that is too new to have any conditions.
        eventually(lambda: all(map(self.serves, kinds)))

    def serves(self, kind):
        group, plural = kind.split("_")
        return self.kubectl(f"get {plural}.{group}").returncode == 0

    def may(self, account, verb, resource, group="", namespace="team"):
        asked = {"verb": verb, "resource": resource, "group": group, "namespace": namespace}
        spec = {"user": f"system:serviceaccount:team:{account}", "resourceAttributes": asked}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        answer = self.kubectl("create -o json -f -", [review | {"spec": spec}]).stdout
        return json.loads(answer)["status"]["allowed"]


@contextmanager
def running_api_server(folder):
    server = ApiServer(folder, free_port())
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(TOKENS)
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key"], check=True)
    etcd = f"""{program("etcd")} --data-dir=etcd --unsafe-no-fsync --listen-peer-urls={peers}
        --listen-client-urls={clients} --advertise-client-urls={clients}"""
    command = f"""{program("kube-apiserver")} --etcd-servers={clients} --cert-dir=.
        --secure-port={server.port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file=tokens --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer=vlops"""

    def is_ready():
        return server.kubectl("get --raw /readyz").returncode == 0

    with (
        serving(etcd.split(), lambda: True, cwd=folder),
        serving(command.split(), is_ready, cwd=folder),
    ):
        server.kubectl("create namespace team").check_returncode()
        server.kubectl("label namespace team pod-security.kubernetes.io/warn=restricted")
        yield server
