"""Versions: the bundles that the ledger has registered."""

from bisect import bisect
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from pydantic_core import from_json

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
        body = from_json(entry.text)  # Three times as fast as `json` on these long bodies.
        return cls(model=entry.subject, time=entry.time, actor=entry.actor, **body)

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
    return _choose(ledger, ledger.entries("version", split_ref(ref)[0]), ref)


def ancestry(ledger: Ledger, version: Version) -> list[Version]:
    """The version, its parent, and so on."""
    line, entries = [version], cache(ledger.entries)
    while parent := line[-1].parent:
        line.append(_choose(ledger, entries("version", split_ref(parent)[0]), parent))
    return line


def add_version(ledger: Ledger, model: str, bundle: str, **facts: Any) -> Version:
    """Give a bundle the model's next number, or the number that it already has."""
    with ledger.locked():
        versions = list_versions(ledger, model)
        for version in versions:
            if version.bundle == bundle:
                return version
        number = versions[-1].number + 1 if versions else 1
        body = {"number": number, "bundle": bundle, **facts}
        return Version.from_entry(ledger.append("version", model, body))


def freed_keys(ledger: Ledger) -> set[str]:
    """The store's keys that `vlops gc` has freed, and that no run has registered since."""
    keys: set[str] = set()
    for entry in sorted(ledger.entries("gc") + ledger.entries("restored"), key=lambda e: e.number):
        (keys.update if entry.kind == "gc" else keys.difference_update)(entry.body["keys"])
    return keys


def _choose(ledger: Ledger, entries: list[Entry], ref: str) -> Version:
    model, number = split_ref(ref)
    if not entries:
        error = unknown("model", model, {entry.subject for entry in ledger.entries("version")})
        raise UsageError(f"{error} `vlops run` trains and registers a model.")
    if number is None:
        return Version.from_entry(entries[-1])
    entry = entries[bisect(entries, number, key=lambda entry: entry.body["number"]) - 1]
    if entry.body["number"] != number:
        newest = entries[-1].body["number"]
        raise UsageError(f"There is no {ref}. The newest version is {model}@{newest}.")
    return Version.from_entry(entry)
