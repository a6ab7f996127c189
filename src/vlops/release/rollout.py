"""Bringing replicas to a desired state, and taking nothing on trust but a probe's answer."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

from vlops.core.errors import RefusedError, VlopsError
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, find_version
from vlops.release.environments import Deployment
from vlops.release.repository import Repository, worker_versions
from vlops.release.state import State, read_state, read_states
from vlops.serving.bundle import verify_bundle
from vlops.serving.client import BusyError, Client, DeadModelError
from vlops.serving.triton.protocol import EXPORTER, worker_name

log = logging.getLogger(__name__)

# Triton notices a change by file time, which S3 keeps in whole seconds, so a switch may need
# writing again a second later.
SWITCH_PAUSES = (0, 1.1)


def exclusive(ledger: Ledger, environment: str, model: str) -> AbstractContextManager[None]:
    """Let one command at a time change a model in an environment."""
    return ledger.exclusive(f"release {environment} {model}")


def reconcile(deployment: Deployment) -> None:
    """Bring every replica that is up to the state that the ledger holds for each model."""
    ledger = Ledger.of(deployment.project)
    for model, state in read_states(ledger, deployment.name).items():
        # A version that hangs raises here, and not under the lock that its rollback needs.
        for replica in filter(Client.is_up, deployment.clients()):
            serves(replica, ledger, model, state)
        with exclusive(ledger, deployment.name, model):
            Rollout(deployment, ledger, model).apply(read_state(ledger, deployment.name, model))


def keep_reconciled(deployment: Deployment) -> None:
    """Reconcile, for a command that has other work to go on with if that fails."""
    try:
        reconcile(deployment)
    except (VlopsError, OSError) as error:
        log.warning("%s could not be brought to its recorded state. %s", deployment.name, error)


def serves(replica: Client, ledger: Ledger, model: str, state: State) -> bool:
    """Whether a real request to the replica meets this routing and these bundles."""
    try:
        routing, workers = replica.probe_router(model)
    except BusyError:
        raise
    except VlopsError:
        return state.live is None
    bundles = {str(n): find_version(ledger, f"{model}@{n}").bundle for n in state.served}
    loaded = {number: facts["bundle"] for number, facts in workers.items()}
    return _routing(state).items() <= routing.items() and loaded == bundles


class Rollout:
    """One model's replicas. Hold `exclusive` while using it.

    An `urgent` one leaves a replica behind when it fails, and goes on with the others.
    """

    def __init__(
        self, deployment: Deployment, ledger: Ledger, model: str, urgent: bool = False
    ) -> None:
        self._deployment, self._ledger, self._model = deployment, ledger, model
        self._urgent, self._repository = urgent, Repository(deployment.repository)
        self._repository.claim(model, f"{ledger.id}/{deployment.name}")
        # Why each replica that is left out is.
        self.problems: list[str] = []
        try:
            self._replicas = deployment.clients()
        except VlopsError as error:
            self._replicas, self.problems = [], [str(error)]
        self._each(_require_up, self._replicas, forgiving=True)

    def prepare(self, state: State) -> None:
        """Load and warm up each version that the state serves. No traffic moves."""
        self._repository.write_exporter()
        numbers = [state.live] if self._urgent else state.served
        versions = [find_version(self._ledger, f"{self._model}@{n}") for n in numbers]
        for version in versions:
            if not self._repository.has_worker(self._model, version.number):
                self._write_worker(version)
        were_up = bool(self._replicas)
        self._each(lambda replica: self._load(replica, versions), self._replicas)
        if were_up and not self._replicas:
            raise VlopsError(" ".join(self.problems))

    def switch(self, state: State) -> None:
        """Send traffic where the state says."""
        if state.live is None:
            self._remove(self._model)
            return
        tasks = {str(n): self._repository.tasks(self._model, n) for n in state.served}
        routing, behind = _routing(state) | {"tasks": tasks}, self._replicas
        # The version that is being replaced is not probed, as it may hang.
        is_written = self._repository.routing(self._model) == routing
        if is_written and not (behind := self._behind(behind, state)):
            return
        for pause in SWITCH_PAUSES:
            time.sleep(pause)
            self._repository.write_router(self._model, routing)
            loaded = self._each(lambda replica: replica.load(self._model), behind)
            if not (behind := self._behind(list(loaded), state)):
                return
        raise VlopsError(
            f"{', '.join(replica.address for replica in behind)} accepted the change but does not "
            f"serve it. Check that it reads {self._repository.address}."
        )

    def clean(self, state: State) -> None:
        """Unload and delete the versions that are no longer needed."""
        names = self._repository.names().union(*self._each(Client.loaded, self._replicas).values())
        for number in worker_versions(self._model, names) - state.kept:
            self._remove(worker_name(self._model, number))

    def apply(self, state: State) -> None:
        self.prepare(state)
        self.switch(state)
        self.clean(state)

    def _write_worker(self, version: Version) -> None:
        bundle = self._deployment.project.store.fetch(version.bundle_key)
        verify_bundle(bundle, version.bundle)
        gates = [entry.body for entry in self._ledger.entries("gate", version.model)]
        references = [gate["reference"] for gate in gates if gate["version"] == version.number]
        settings = {"model": version.model, "version": version.number, "bundle": version.bundle}
        reference = references[-1] if references else {}
        self._repository.write_worker(bundle, settings | {"reference": reference})

    def _load(self, replica: Client, versions: list[Version]) -> None:
        loaded = replica.loaded()
        if EXPORTER not in loaded:
            try:
                replica.load(EXPORTER)
            except VlopsError as error:  # Being without metrics must not hold up a rollback.
                log.warning("vlops's metrics are not exposed. %s", error)
        for version in versions:
            name = worker_name(version.model, version.number)
            if name in loaded:
                try:
                    self._check(replica, version)
                    continue
                except DeadModelError:
                    replica.unload(name)
            replica.load(name)
            self._check(replica, version)

    def _check(self, replica: Client, version: Version) -> None:
        facts = replica.probe_worker(worker_name(version.model, version.number))
        if facts["bundle"] != version.bundle:
            raise RefusedError(f"{replica.address} loaded another bundle as {version.ref}.")
        if self._deployment.settings.device == "cuda" and facts["device"] != "cuda":
            raise VlopsError(
                f"{replica.address} would run {version.ref} on its CPU, but the environment "
                "has `device: cuda`. Give it a GPU and onnxruntime-gpu."
            )

    def _behind(self, replicas: list[Client], state: State) -> list[Client]:
        return [one for one in replicas if not serves(one, self._ledger, self._model, state)]

    def _remove(self, name: str) -> None:
        self._repository.remove(name)
        self._each(lambda replica: replica.unload(name), self._replicas)

    def _each(
        self, action: Callable[[Client], Any], replicas: list[Client], forgiving: bool = False
    ) -> dict[Client, Any]:
        """Each replica's result, found in parallel. An error is raised once all have ended."""
        with ThreadPoolExecutor(max(1, len(replicas))) as threads:
            calls = {replica: threads.submit(action, replica) for replica in replicas}
        for replica, call in list(calls.items()):
            if isinstance(call.exception(), VlopsError) and (forgiving or self._urgent):
                self.problems.append(str(calls.pop(replica).exception()))
                self._replicas = [other for other in self._replicas if other is not replica]
        return {replica: call.result() for replica, call in calls.items()}


def _routing(state: State) -> dict[str, Any]:
    return {"live": state.live, "canary": state.canary and asdict(state.canary)}


def _require_up(replica: Client) -> None:
    if not replica.is_up():
        raise VlopsError(f"{replica.address} cannot be reached.")
