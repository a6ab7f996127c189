"""Versions: the bundles that the ledger has registered."""

from dataclasses import dataclass
from typing import Any, Self

from vlops.core.errors import UsageError, unknown
from vlops.core.settings import split_ref
from vlops.ledger.chain import Entry, Ledger


@dataclass(frozen=True)
class Version:
    model: str
    number: int
    # The digests of the bundle and of the checkpoint that it was exported from.
    bundle: str
    checkpoint: str
    # The version that training started from, as NAME@N.
    parent: str | None
    # For `pretrain`, `finetune` and `evaluate`: each dataset's NAME@N and its digest.
    datasets: dict[str, dict[str, str]]
    # By task, then metric.
    scores: dict[str, dict[str, float]]
    # What each stage recorded about its run.
    provenance: dict[str, Any]
    time: str
    actor: str

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        return cls(model=entry.subject, time=entry.time, actor=entry.actor, **entry.body)

    @property
    def ref(self) -> str:
        return f"{self.model}@{self.number}"

    @property
    def trained_on(self) -> list[str]:
        return sorted(self.datasets["pretrain"] | self.datasets["finetune"])

    @property
    def bundle_key(self) -> str:
        """Where the store keeps the bundle."""
        return f"bundles/{self.bundle}"

    @property
    def checkpoint_key(self) -> str:
        return f"checkpoints/{self.checkpoint}"


def list_versions(ledger: Ledger, model: str | None = None) -> list[Version]:
    return [Version.from_entry(entry) for entry in ledger.entries("version", model)]


def find_version(ledger: Ledger, ref: str) -> Version:
    """The version NAME@N, or the newest for a bare NAME."""
    model, number = split_ref(ref)
    versions = list_versions(ledger, model)
    if not versions:
        error = unknown("model", model, {version.model for version in list_versions(ledger)})
        raise UsageError(f"{error} `vlops run` trains and registers a model.")
    if number is None:
        return versions[-1]
    for version in versions:
        if version.number == number:
            return version
    raise UsageError(f"There is no {ref}. The newest version is {versions[-1].ref}.")


def ancestry(ledger: Ledger, version: Version) -> list[Version]:
    """The version, its parent, and so on."""
    parents = ancestry(ledger, find_version(ledger, version.parent)) if version.parent else []
    return [version, *parents]


def add_version(ledger: Ledger, model: str, bundle: str, **facts: Any) -> Version:
    """Give a bundle the model's next number, or the number that it already has."""
    with ledger.locked():
        versions = list_versions(ledger, model)
        for version in versions:
            if version.bundle == bundle:
                return version
        body = {"number": len(versions) + 1, "bundle": bundle, **facts}
        return Version.from_entry(ledger.append("version", model, body))
