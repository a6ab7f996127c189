"""Running NVIDIA's Triton on this machine: the embedded server, or an environment's replica."""

import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from vlops.core.errors import UsageError, VlopsError
from vlops.core.files import atomic
from vlops.core.project import Project
from vlops.release import processes
from vlops.release.environments import SERVER_FILE, SERVER_LOCK, Deployment, find_deployment
from vlops.release.install import has_gpu, install_triton
from vlops.release.prometheus import running_prometheus
from vlops.release.repository import Repository
from vlops.release.rollout import keep_reconciled, reconcile
from vlops.release.settings import Ports
from vlops.serving.client import KEY_HEADER, Client

# Each of these would let a caller run code, or read memory or files.
RESTRICTED = "model-repository,shared-memory,trace,logging"
SECONDS_BETWEEN_CHECKS = 10


@dataclass(frozen=True)
class Server:
    deployment: Deployment
    ports: Ports
    process: subprocess.Popen[bytes]
    log: Path

    def wait(self) -> None:
        """Serve until interrupted. Meanwhile, restart any model whose process has died."""
        while self.process.poll() is None:
            if self.deployment.settings.embedded:
                keep_reconciled(self.deployment)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(SECONDS_BETWEEN_CHECKS)
        raise processes.stopped("Triton", self.log)


@contextmanager
def running_triton(
    project: Project, environment: str = "local", free_ports: bool = False, monitored: bool = False
) -> Iterator[Server]:
    """Serve what the environment has live. Other commands find the server by themselves.

    If it is `monitored`, Prometheus runs beside the embedded Triton.
    """
    deployment = find_deployment(project, environment)
    ports = processes.pick_free_ports() if free_ports else deployment.settings.ports
    if not deployment.settings.embedded:
        # A replica serves what the repository holds, and so starts even if the ledger is down.
        with _triton(deployment, ports) as server:
            yield server
        return
    with _embedded(deployment, ports, monitored) as server:
        reconcile(server.deployment)
        yield server


@contextmanager
def reachable(project: Project, environment: str) -> Iterator[Deployment]:
    """The deployment. If its embedded Triton is stopped, one runs meanwhile to prove changes on."""
    deployment = find_deployment(project, environment)
    if deployment.ports or not deployment.settings.embedded:
        yield deployment
        return
    with _embedded(deployment, processes.pick_free_ports()) as server:
        yield server.deployment


@contextmanager
def _embedded(deployment: Deployment, ports: Ports, monitored: bool = False) -> Iterator[Server]:
    file = deployment.folder / SERVER_FILE
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(deployment.folder / SERVER_LOCK, timeout=1))
        except Timeout:
            raise VlopsError(
                f"Triton is already running for {deployment.name}. `vlops status` shows where."
            ) from None
        file.unlink(missing_ok=True)
        key, url = secrets.token_hex(), deployment.prometheus
        if monitored and not url:
            url = stack.enter_context(running_prometheus(deployment, ports))
        deployment = replace(deployment, key=key, ports=ports, prometheus=url)
        server = stack.enter_context(_triton(deployment, ports))
        stack.callback(file.unlink, missing_ok=True)
        with atomic(file) as draft:
            draft.touch(0o600)
            draft.write_text(json.dumps({"key": key, "ports": dict(ports), "prometheus": url}))
        yield server


@contextmanager
def _triton(deployment: Deployment, ports: Ports) -> Iterator[Server]:
    settings, key, tls = deployment.settings, deployment.key, deployment.tls
    if not key:
        raise UsageError(f"Set ${settings.key_variable} to the key that guards model control.")
    if settings.device == "cuda" and not has_gpu():
        raise VlopsError(
            f"{deployment.name} has `device: cuda`, but `nvidia-smi` finds no GPU here. "
            "Check the driver, or set `device: cpu`."
        )
    host = settings.host
    processes.require_free(host, ports, "http", "grpc", "triton_metrics", "vlops_metrics")
    triton = install_triton()
    Repository(deployment.repository).create()
    command: list[str | Path] = [
        triton.home / "bin/tritonserver",
        f"--backend-directory={triton.home / 'backends'}",
        f"--model-repository={deployment.repository}",
        *("--model-control-mode=explicit", "--load-model=*", "--disable-auto-complete-config"),
        # One model that cannot load must not take the others down.
        *("--exit-on-error=false", "--strict-readiness=false"),
        "--exit-timeout-secs=10",
        # A pooled request keeps its model in memory after that has been unloaded.
        "--grpc-infer-allocation-pool-size=0",
        # The threads that carry the routers' calls to the workers.
        "--backend-config=python,thread-pool-size=64",
        f"--http-restricted-api={RESTRICTED}:{KEY_HEADER}={key}",
        f"--grpc-restricted-protocol={RESTRICTED}:{KEY_HEADER}={key}",
        *(f"--http-address={host}", f"--http-port={ports.http}"),
        *(f"--grpc-address={host}", f"--grpc-port={ports.grpc}"),
        *(f"--metrics-address={host}", f"--metrics-port={ports.triton_metrics}"),
    ]
    if tls:
        command += [
            "--grpc-use-ssl=true",
            *(f"--grpc-server-cert={tls.certificate}", f"--grpc-server-key={tls.key}"),
        ]

    def is_ready() -> bool:
        with Client(deployment.address(ports.grpc), tls=tls) as client:
            return client.is_up()

    log = deployment.folder / ("triton.log" if settings.embedded else f"triton-{ports.grpc}.log")
    with tempfile.TemporaryDirectory(prefix="vlops-metrics-") as metrics_folder:
        variables = triton.variables | {
            # With a GPU present, failing to use it is an error rather than a slow server.
            "VLOPS_DEVICE": "cuda" if settings.device != "cpu" and has_gpu() else "cpu",
            "VLOPS_METRICS_ADDRESS": f"{host}:{ports.vlops_metrics}",
            "PROMETHEUS_MULTIPROC_DIR": metrics_folder,
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        with processes.running(command, log, is_ready, variables) as process:
            processes.hide_from_ps(process.pid, os.fsencode(f"{KEY_HEADER}={key}"))
            yield Server(deployment, ports, process, log)
