"""What happened when, and what was answering requests at any time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from vlops.core.errors import UsageError, unknown
from vlops.core.project import Project
from vlops.ledger.chain import Entry, Ledger


@dataclass
class Period:
    """A time in which a version answered requests, as `live`, a `canary` or `held`."""

    version: str
    environment: str
    role: str
    start: str
    # None if it goes on.
    end: str | None = None


@dataclass(frozen=True)
class Event:
    number: int
    time: str
    actor: str
    kind: str
    summary: str

    @classmethod
    def of(cls, entry: Entry) -> Event:
        # In one line, so that a waiver's text cannot pass for another entry.
        summary = " ".join(_summary(entry).split())
        return cls(entry.number, entry.time, entry.actor, entry.kind, summary)


def read_log(
    project: Project, model: str | None = None, environment: str | None = None
) -> list[Event]:
    """The ledger's entries in words, oldest first."""
    return [Event.of(entry) for entry in _select(Ledger.of(project), model, environment)]


def served_at(
    project: Project, time: datetime | str, model: str | None = None, environment: str | None = None
) -> list[Period]:
    """What was answering requests at a time, which is UTC unless it says otherwise."""
    moment = stamp(time)
    periods = served_periods(_select(Ledger.of(project), model, environment))
    return [p for p in periods if p.start <= moment and (p.end is None or moment < p.end)]


def served_periods(entries: Iterable[Entry]) -> list[Period]:
    """Replay the releases among the entries."""
    periods: list[Period] = []
    current: dict[tuple[str, str], dict[tuple[int, str], Period]] = defaultdict(dict)
    for entry in (entry for entry in entries if entry.kind == "release"):
        environment, state = entry.body["environment"], entry.body["state"]
        before, ends = current[environment, entry.subject], _roles(state)
        for role, period in list(before.items()):
            # A canary that nobody ended has stopped by itself.
            has_lapsed = period.end is not None and period.end <= entry.time
            if has_lapsed or role not in ends:
                before.pop(role).end = period.end if has_lapsed else entry.time
        for (number, name), end in ends.items():
            if (number, name) not in before:
                periods.append(Period(f"{entry.subject}@{number}", environment, name, entry.time))
                before[number, name] = periods[-1]
            before[number, name].end = end
    now = stamp(datetime.now(UTC))
    for period in periods:
        period.end = period.end if period.end and period.end <= now else None
    return periods


def stamp(time: datetime | str) -> str:
    """A time as the ledger writes it, in which form times sort as text."""
    try:
        moment = datetime.fromisoformat(time.strip()) if isinstance(time, str) else time
        moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except ValueError, OverflowError:
        raise UsageError(
            f"{time!r} is not a time. Write it like 2026-03-14T09:30, which is UTC, "
            "or 2026-03-14T09:30+01:00."
        ) from None
    return moment.isoformat(timespec="milliseconds")


def _roles(state: dict[str, Any]) -> dict[tuple[int, str], str | None]:
    """Each version that a state serves and its role, with the time at which that runs out."""
    roles: dict[tuple[int, str], str | None] = {
        (number, "live" if number == state["live"] else "held"): None
        for number in (state["live"], *state["held"].values())
        if number
    }
    if canary := state["canary"]:
        roles[canary["version"], "canary"] = stamp(datetime.fromtimestamp(canary["until"], UTC))
    return roles


def _select(ledger: Ledger, model: str | None, environment: str | None) -> list[Entry]:
    entries = ledger.entries()
    # A misspelt name would otherwise read as "nothing happened".
    if environment:
        names = {e.body["environment"] for e in entries if e.kind in ("gate", "release")}
        if environment not in names:
            raise unknown("environment in the ledger", environment, names)
        entries = [e for e in entries if e.body.get("environment") == environment]
    if model:
        if model not in (names := {entry.subject for entry in ledger.entries("version")}):
            raise unknown("model", model, names)
        entries = [e for e in entries if e.subject == model and e.kind != "dataset"]
    return entries


def _summary(entry: Entry) -> str:
    body = entry.body
    ref = f"{entry.subject}@{body.get('version', body.get('number'))}"
    match entry.kind:
        case "ledger":
            return f"ledger {body['id']} begun"
        case "dataset":
            return f"{ref} added, with {body['counts']['records']:,} records"
        case "version":
            return f"{ref} registered" + (f", from {body['parent']}" if body["parent"] else "")
        case "gate":
            return f"{ref} gated for {body['environment']}: {body['outcome']}"
        case "release":
            notes = [f"{key}: {body[key]}" for key in ("waiver", "reason", "holder") if key in body]
            notes += ["canary skipped"] if body.get("canary") == "skipped" else []
            action = "rollback to" if body["action"] == "rollback" else body["action"]
            return "; ".join([f"{action} {ref} in {body['environment']}", *notes])
        case "trigger":
            return f"{body['action']} for {ref}: {'; '.join(body['reasons'])}"
        case "takedown":
            images = ", ".join(image[:12] for image in body["images"])
            return f"{images} taken down" + (f": {body['reason']}" if body["reason"] else "")
        case "receipt":
            return f"erasure finished; the receipt is {body['key']}"
        case "restored":
            return f"{ref} trained again, and its freed weights stored"
        case "gc":
            return f"freed {', '.join(body['versions']) or 'features and leftovers'}"
        case _:
            return f"{entry.subject} {entry.text}".strip()
