"""What an environment should serve. Each release entry in the ledger holds the whole of it."""

import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from vlops.core.errors import RefusedError
from vlops.ledger.chain import Entry, Ledger
from vlops.ledger.versions import Version


@dataclass(frozen=True)
class Trial:
    """A canary: `version` is sent this `share` of the requests, `until` a Unix time.

    A request that it has not answered in `timeout` seconds goes to the live version.
    """

    version: int
    share: float
    until: float
    timeout: float


@dataclass(frozen=True)
class State:
    """One model in one environment. Versions are given by number."""

    live: int | None = None
    canary: Trial | None = None
    # The versions that were live before, oldest first. A rollback goes to the last.
    earlier: list[int] = field(default_factory=list)
    # Withdrawn versions, in the order that they were withdrawn.
    barred: list[int] = field(default_factory=list)
    # Whether the live version came by a rollback, so that repeating the command changes nothing.
    rolled_back: bool = False
    # Set by a rollback: nothing is promoted automatically until a person resumes.
    paused: bool = False
    # Versions that must go on answering, by who needs them, such as a search index.
    held: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        values = entry.body["state"]
        canary = values["canary"]
        running = canary and canary["until"] > time.time()
        return cls(**values | {"canary": Trial(**canary) if running else None})

    @property
    def served(self) -> list[int]:
        """The versions that answer requests."""
        versions = {self.live, self.canary and self.canary.version, *self.held.values()}
        return sorted(version for version in versions if version)

    @property
    def kept(self) -> set[int]:
        """Also those that stay loaded: the next to roll back to, and the last one withdrawn,
        which may still be finishing requests."""
        return {*self.served, *self.earlier[-1:], *self.barred[-1:]}

    def barring(self, version: int) -> Self:
        earlier, barred = without(self.earlier, version), [*self.barred, version]
        return replace(self, canary=None, earlier=earlier, barred=barred)

    def require_open_to(self, version: Version, since: Self) -> None:
        """Refuse to go on releasing a version if another command has got in first."""
        if (self.live, self.barred) != (since.live, since.barred):
            raise RefusedError(
                f"Another command has changed what is live, which is now {version.model}@"
                f"{self.live}. Gate {version.ref} again."
            )
        if self.canary and self.canary.version != version.number:
            raise RefusedError(
                f"{version.model}@{self.canary.version} is on trial as a canary. Wait for that to "
                "end, or withdraw it with `vlops rollback`."
            )


def without(versions: list[int], version: int) -> list[int]:
    return [number for number in versions if number != version]


def releases(ledger: Ledger, environment: str, model: str | None = None) -> list[Entry]:
    return [e for e in ledger.entries("release", model) if e.body["environment"] == environment]


def read_states(ledger: Ledger, environment: str) -> dict[str, State]:
    newest = {entry.subject: entry for entry in releases(ledger, environment)}
    return {model: State.from_entry(entry) for model, entry in newest.items()}


def read_state(ledger: Ledger, environment: str, model: str) -> State:
    entries = releases(ledger, environment, model)
    return State.from_entry(entries[-1]) if entries else State()


def write_state(
    ledger: Ledger, environment: str, model: str, state: State, action: str, **facts: Any
) -> None:
    body = {"environment": environment, "action": action, **facts, "state": asdict(state)}
    ledger.append("release", model, body)
