"""Trying a version on a growing share of real requests, with Prometheus's figures as the judge."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from math import ceil
from typing import Any

from scipy.special import bdtrc

from vlops.core.errors import InconclusiveError, RefusedError, VlopsError
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version
from vlops.release.changes import change
from vlops.release.environments import Deployment, find_deployment
from vlops.release.prometheus import query
from vlops.release.settings import Canary
from vlops.release.state import State, Trial, read_state

log = logging.getLogger(__name__)

# A canary is looked at many times, so each look must seldom blame it by chance.
CHANCE = 0.001
# A slowdown of less than this is within what a busy machine adds.
SLACK_SECONDS = 0.025
LOOKS_PER_STEP = 20
# How long after its step should have ended a canary takes traffic, if nobody ends it.
GRACE_SECONDS = 60


class FailedTrialError(RefusedError):
    pass


@dataclass(frozen=True)
class Figures:
    """The canary's part of the good requests of one step. Clients' bad ones are left out."""

    requests: int = 0
    failed: int = 0
    seconds: float | None = None
    live_seconds: float | None = None

    def fault(self, plan: Canary) -> str | None:
        if self.failed and bdtrc(self.failed - 1, self.requests, plan.max_error_rate) < CHANCE:
            return f"it failed {self.failed} of {self.requests} requests"
        if self.requests < plan.min_requests or not (self.seconds and self.live_seconds):
            return None
        if self.seconds > self.live_seconds * plan.max_slowdown + SLACK_SECONDS:
            return f"it took {self.seconds:.3f} s a request, against {self.live_seconds:.3f} s"
        return None

    def suffice(self, plan: Canary) -> bool:
        enough = self.requests >= plan.min_requests
        return enough and self.failed <= self.requests * plan.max_error_rate


@contextmanager
def on_trial(
    project: Project,
    version: Version,
    environment: str,
    plan: Canary,
    before: State,
    grounds: dict[str, Any],
) -> Iterator[dict[str, Any]]:
    """Take the version through each share, and yield the evidence. On any error, withdraw it."""
    query(find_deployment(project, environment), "vector(1)")
    steps: list[dict[str, Any]] = []
    trial: Trial | None = None

    def advanced(state: State) -> State:
        state.require_open_to(version, since=before)
        if steps:
            _require_running(trial, state)
        until = time.time() + plan.patience + GRACE_SECONDS
        share = plan.shares[len(steps)]
        return replace(state, canary=Trial(version.number, share, until, plan.timeout))

    try:
        for share in plan.shares:
            facts = {"version": version.number, **grounds}
            state = change(project, environment, version.model, "canary", advanced, facts).after
            trial = state.canary
            log.info("%s takes %g%% of the requests in %s.", version.ref, share * 100, environment)
            figures = _watch(find_deployment(project, environment), version, plan, state)
            steps.append({"share": share, **asdict(figures)})
        yield {"canary": steps}
    except BaseException as error:
        if trial:
            _withdraw(project, version.model, environment, trial, error)
        raise


def _require_running(trial: Trial | None, state: State) -> None:
    if state.canary != trial:
        raise RefusedError("Another command has ended this canary, or taken it over.")


def _watch(deployment: Deployment, version: Version, plan: Canary, state: State) -> Figures:
    ledger, started = Ledger.of(deployment.project), time.monotonic()
    figures = Figures()
    while (elapsed := time.monotonic() - started) < plan.patience:
        time.sleep(plan.seconds / LOOKS_PER_STEP)
        _require_running(state.canary, read_state(ledger, deployment.name, version.model))
        try:
            figures = _measure(deployment, version, state, ceil(elapsed) or 1)
        except VlopsError:
            continue  # Prometheus may be back before the patience runs out.
        if fault := figures.fault(plan):
            raise FailedTrialError(f"{version.ref} was withdrawn and barred: {fault}.")
        if elapsed >= plan.seconds and figures.suffice(plan):
            return figures
    raise InconclusiveError(
        f"{version.ref} was withdrawn for want of evidence: in {plan.patience:g} s Prometheus saw "
        f"it fail {figures.failed} of {figures.requests} requests, and {plan.min_requests} are "
        "needed. Promote it again when there is more traffic, or with --no-canary."
    )


def _measure(deployment: Deployment, version: Version, state: State, seconds: int) -> Figures:
    def increase(metric: str, number: int | None, also: str = "") -> float:
        labels = f'environment="{deployment.name}", model="{version.model}", version="{number}"'
        expression = f"sum(increase({metric}{{{labels}, {also}}}[{seconds}s]))"
        return sum(sample.value for sample in query(deployment, expression))

    def latency(number: int | None) -> float | None:
        count = increase("vlops_request_seconds_count", number)
        return increase("vlops_request_seconds_sum", number) / count if count else None

    ok, failed = (
        round(increase("vlops_requests_total", version.number, f'outcome="{outcome}"'))
        for outcome in ("ok", "failed")
    )
    return Figures(ok + failed, failed, latency(version.number), latency(state.live))


def _withdraw(
    project: Project, model: str, environment: str, trial: Trial, error: BaseException
) -> None:
    def withdrawn(state: State) -> State:
        if state.canary != trial:
            return state
        if isinstance(error, FailedTrialError):
            return state.barring(trial.version)
        return replace(state, canary=None)

    facts = {"version": trial.version, "reason": str(error) or "interrupted"}
    # If this fails too, the routers end the canary when its time is up.
    with suppress(VlopsError, OSError):
        change(project, environment, model, "withdraw", withdrawn, facts, urgent=True)
