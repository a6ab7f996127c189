"""Where a version came from, and what has become of it. All is read from the ledger."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from vlops.audit.history import Event, served_periods
from vlops.core.project import Project
from vlops.ledger.chain import Entry, Ledger
from vlops.ledger.takedowns import barring
from vlops.ledger.versions import Version, ancestry, find_version

Facts = dict[str, Any]
TRAINING = ("pretrain", "finetune")
# What each stage records of where it ran. A reused stage may have run elsewhere than the rest.
CIRCUMSTANCES = ("source", "libraries", "image", "kubeflow_run")
HARDWARE = ("device", "bf16", "threads", "processes")


def lineage(project: Project, ref: str) -> Facts:
    """The version's chain as nested facts."""
    ledger = Ledger.of(project)
    version, *parents = ancestry(ledger, find_version(ledger, ref))
    stages, plan = version.provenance, version.provenance["register"]["plan"]
    usual = {name: stages["finetune"][name] for name in CIRCUMSTANCES}
    releases = ledger.entries("release", version.model)
    decisions = _decisions([*ledger.entries("gate", version.model), *releases], version.number)
    return {
        "version": version.ref,
        "registered": {"time": version.time, "by": version.actor},
        "bundle": version.bundle,
        "checkpoint": version.checkpoint,
        "barred_by": [asdict(Event.of(entry)) for entry in barring(ledger, version)],
        "datasets": _datasets(version),
        "features": {"encoder": stages["extract"]["encoder"], **plan["recipe"]["vision"]},
        "pretrained": pretrained(version),
        "parents": {
            one.ref: {"trained_on": one.trained_on, "pretrained": pretrained(one)}
            for one in parents
        },
        "settings": plan["settings"],
        "seed": plan["recipe"]["seed"],
        "recipe": plan["recipe"],
        "stages": {
            name: _stage(facts, usual) for name, facts in stages.items() if "started" in facts
        },
        **usual,
        "scores": version.scores,
        "decisions": [asdict(Event.of(entry)) for entry in decisions],
        "served": [asdict(p) for p in served_periods(releases) if p.version == version.ref],
    }


def pretrained(version: Version) -> dict[str, str]:
    """The public checkpoints in a version, with their revisions."""
    return dict(version.provenance["finetune"]["plan"]["revisions"])


def _decisions(entries: list[Entry], number: int) -> Iterator[Entry]:
    """The gates and releases of a version, and the rollbacks that withdrew it."""
    barred: dict[str, bool] = {}
    for entry in sorted(entries, key=lambda entry: entry.number):
        environment = entry.body["environment"]
        was_barred = barred.get(environment, False)
        if entry.kind == "release":
            barred[environment] = number in entry.body["state"]["barred"]
        if entry.body["version"] == number or (barred.get(environment) and not was_barred):
            yield entry


def _datasets(version: Version) -> Facts:
    datasets: Facts = {}
    for stage, digests in version.datasets.items():
        for ref, digest in digests.items():
            checks = version.provenance["validate"]["contracts"][ref]["checks"]
            warnings = [f"{c['suite']}: {c['expectation']}" for c in checks if not c["passed"]]
            facts = {"digest": digest, "used_to": [], "checks": len(checks), "not_met": warnings}
            datasets.setdefault(ref, facts)["used_to"].append(stage)
    return datasets


def _stage(facts: Facts, usual: Facts) -> Facts:
    return {
        **{key: facts[key] for key in ("started", "seconds", *HARDWARE) if key in facts},
        **{key: value for key, value in facts.get("metrics", {}).items() if key != "validation"},
        "code": facts["plan"]["code"],
        **{name: facts[name] for name in CIRCUMSTANCES if facts[name] != usual[name]},
    }
