"""Retraining when there is a reason to, and never twice on the same data."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

from vlops.core.errors import VlopsError
from vlops.core.files import digest_of
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, find_version
from vlops.monitoring import triggers
from vlops.release.environments import Deployment, find_deployment
from vlops.release.promotion import Unattended, promote_unattended
from vlops.release.rollout import keep_reconciled
from vlops.release.state import read_states

log = logging.getLogger(__name__)

Action = Literal["none", "ask for labels", "wait", "retrain", "error"]


@dataclass(frozen=True)
class Decision:
    model: str
    action: Action
    reasons: list[str]
    # What came of each version that retraining registered.
    versions: list[Unattended] = field(default_factory=list)


def watch_once(project: Project, environment: str = "local") -> Iterator[Decision]:
    """Look at each model that is live, and retrain those that need it."""
    deployment, ledger = find_deployment(project, environment), Ledger.of(project)
    keep_reconciled(deployment)
    for model, state in read_states(ledger, environment).items():
        if state.live is None:
            continue
        try:
            decision = _decide(deployment, ledger, find_version(ledger, f"{model}@{state.live}"))
            yield _retrain(deployment, decision) if decision.action == "retrain" else decision
        except (VlopsError, OSError) as error:
            yield Decision(model, "error", [str(error)])


def _decide(deployment: Deployment, ledger: Ledger, live: Version) -> Decision:
    project, settings, model = deployment.project, deployment.settings, live.model
    # Data that a newer version already had is not new, even if that version never went live.
    data = triggers.training_data(project, find_version(ledger, model))
    added = sum(len(triggers.added_records(then, now, "train")) for then, now in data)
    reasons = []
    if added >= settings.watch.new_records:
        reasons.append(f"{added} training records are new")
    if signals := triggers.drifted_signals(deployment, live):
        reasons.append(f"drift in {', '.join(signals)}")
    reasons += triggers.decayed_metrics(project, live, settings.gate)
    if not reasons:
        return Decision(model, "none", [])

    action: Action = "retrain" if added else "ask for labels"
    key = digest_of([now.digest for _, now in data])
    with ledger.locked():
        earlier = [e for e in ledger.entries("trigger", model) if e.body["action"] == action]
        repeated = any(entry.body["data"] == key for entry in earlier)
        if action == "retrain" and repeated:
            note = "a run on this data has been started; if it failed, `vlops run` repeats it"
            return Decision(model, "wait", [*reasons, note])
        if action == "retrain" and earlier:
            rest = timedelta(hours=settings.watch.cool_down_hours)
            if datetime.now(UTC) < (end := datetime.fromisoformat(earlier[-1].time) + rest):
                return Decision(model, "wait", [*reasons, f"cooling down until {end:%F %R} UTC"])
        if not repeated:
            body = {"version": live.number, "environment": deployment.name, "action": action}
            ledger.append("trigger", model, body | {"reasons": reasons, "data": key})
    return Decision(model, action, reasons)


def _retrain(deployment: Deployment, decision: Decision) -> Decision:
    from vlops.orchestration.runs import run  # DVC and Kubeflow are slow to import.

    project = deployment.project
    log.info("Retraining %s: %s.", decision.model, "; ".join(decision.reasons))
    versions = run(project, model=decision.model, on=deployment.settings.watch.run_on).versions
    outcomes = [promote_unattended(project, version.ref, deployment.name) for version in versions]
    return replace(decision, versions=outcomes)
