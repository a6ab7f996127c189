"""Finding an environment's Triton servers."""

import os
import random
import socket
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from vlops.core.errors import VlopsError
from vlops.core.files import read_json
from vlops.core.project import Project
from vlops.release.settings import Environment, Ports, read_environment
from vlops.serving.client import Client, Tls

# The embedded Triton's ports and key. They count only while `vlops serve` holds the lock.
SERVER_FILE, SERVER_LOCK = "server.json", "server.lock"


@dataclass(frozen=True)
class Deployment:
    """An environment as it is now."""

    project: Project
    name: str
    settings: Environment
    key: str | None
    # The embedded Triton's ports, while it runs.
    ports: Ports | None
    # The URL of the Prometheus that scrapes it.
    prometheus: str | None

    @property
    def folder(self) -> Path:
        return environment_folder(self.project, self.name)

    @property
    def repository(self) -> str:
        address = self.settings.repository or str(self.folder / "models")
        return address if "://" in address else str(self.project.root / address)

    @property
    def tls(self) -> Tls | None:
        if not (tls := self.settings.tls):
            return None
        files = {name: self.project.root / value for name, value in tls if isinstance(value, Path)}
        service_name = self.settings.service and self.settings.service.rpartition(":")[0]
        return tls.model_copy(update={**files, "server_name": tls.server_name or service_name})

    def address(self, port: int) -> str:
        """Where this machine reaches one of the embedded Triton's ports."""
        return f"{self.settings.host.replace('0.0.0.0', '127.0.0.1')}:{port}"

    def clients(self) -> list[Client]:
        """A client for each replica: none while the embedded Triton is stopped."""
        addresses = [self.address(self.ports.grpc)] if self.ports else self.settings.replicas
        if self.settings.service:
            addresses = [*addresses, *_resolve(self.settings.service)]
        return [Client(address, self.key, self.tls) for address in addresses]


def environment_folder(project: Project, environment: str) -> Path:
    folder = project.state / "environments" / environment
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def find_deployment(project: Project, environment: str) -> Deployment:
    settings = read_environment(project, environment)
    folder = environment_folder(project, environment)
    if settings.embedded and _is_held(folder / SERVER_LOCK) and (folder / SERVER_FILE).exists():
        server = read_json(folder / SERVER_FILE)
        key, ports, prometheus = server["key"], Ports(**server["ports"]), server["prometheus"]
    else:
        key, ports, prometheus = os.environ.get(settings.key_variable), None, settings.prometheus
    return Deployment(project, environment, settings, key, ports, prometheus)


def connect(project: Project, environment: str = "local") -> Client:
    """A client of one of the environment's replicas."""
    clients = find_deployment(project, environment).clients()
    for client in random.sample(clients, len(clients)):
        if client.is_up():
            return client
    raise VlopsError(
        f"No Triton is running for {environment}. Start one with `vlops serve --env {environment}`."
    )


def _is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True


def _resolve(service: str) -> list[str]:
    host, _, port = service.rpartition(":")
    try:
        found = {entry[4][0] for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
    except OSError as error:
        raise VlopsError(
            f"The service {host} has no replicas, or cannot be found: {error}"
        ) from None
    return sorted(f"[{ip}]:{port}" if ":" in str(ip) else f"{ip}:{port}" for ip in found)
