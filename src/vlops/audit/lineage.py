"""Where a version came from, and what has become of it."""

from typing import Any

from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, find_version


def lineage(project: Project, ref: str) -> dict[str, Any]:
    """The version's chain as nested facts, read from the ledger alone."""
    ledger = Ledger.of(project)
    return _lineage(ledger, find_version(ledger, ref))


def _lineage(ledger: Ledger, version: Version) -> dict[str, Any]:
    stages = version.provenance
    settings, trained = stages["register"]["plan"]["settings"], stages["finetune"]
    parent = version.parent and _lineage(ledger, find_version(ledger, version.parent))
    return {
        "version": version.ref,
        "registered": f"{version.time} by {version.actor}",
        "bundle": version.bundle,
        "recipe": f"{settings['recipe']}, {settings.get('size', 'small')}",
        "seed": trained["plan"]["seed"],
        "source": trained["source"],
        "pretrained": trained["plan"]["revisions"],
        "features": stages["extract"]["encoder"],
        "parent": parent,
        **{
            stage: {
                "datasets": version.datasets[stage],
                "tasks": stages[stage].get("tasks", []),
                "steps": stages[stage].get("metrics", {}).get("steps", 0),
                "seconds": stages[stage]["seconds"],
            }
            for stage in ("pretrain", "finetune")
        },
        "evaluate": {"datasets": version.datasets["evaluate"], "scores": version.scores},
        "libraries": trained["libraries"],
        "history": [
            f"{entry.time} {entry.body.get('action', 'gate')} in {entry.body['environment']} "
            f"by {entry.actor}{': ' + entry.body['outcome'] if entry.kind == 'gate' else ''}"
            for entry in ledger.entries(subject=version.model)
            if entry.kind in ("gate", "release") and entry.body["version"] == version.number
        ],
    }
