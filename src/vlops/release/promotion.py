"""Changing what is live: promotion, rollback, and keeping a version loaded for those who need it.

A change loads its versions on every replica, then writes the ledger, then moves the traffic. Up to
the write nothing has happened; after it, the next command finishes what an interrupted one began.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vlops.core.errors import InconclusiveError, RefusedError, UsageError, VlopsError
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, find_version
from vlops.release.embedded import reachable
from vlops.release.rollout import Rollout, exclusive
from vlops.release.settings import read_environment
from vlops.release.state import State, read_state, write_state


@dataclass(frozen=True)
class Release:
    model: str
    environment: str
    # Versions as NAME@N. They are the same if the command changed nothing.
    live: str | None
    was_live: str | None


def promote(
    project: Project, ref: str, environment: str = "local", waiver: str | None = None
) -> Release:
    """Make a version live, if it has passed the gate or `waiver` says why it need not."""
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    read_environment(project, environment)
    before = read_state(ledger, environment, version.model)
    grounds = {}
    if before.live != version.number:
        grounds = _grounds(project, version, environment, before, waiver)

    def promoted(state: State) -> State:
        if state.live == version.number:
            return state
        if state.live != before.live:
            raise RefusedError(
                f"{version.model}@{state.live} went live meanwhile. Gate {version.ref} against it."
            )
        earlier = [n for n in (*state.earlier, state.live) if n and n != version.number]
        barred = [n for n in state.barred if n != version.number]
        return replace(
            state,
            live=version.number,
            canary=None,
            earlier=earlier,
            barred=barred,
            rolled_back=False,
        )

    return change(project, environment, version.model, "promote", promoted, **grounds)


def rollback(
    project: Project, model: str, environment: str = "local", to: int | None = None
) -> Release:
    """Go back to the version that was live before, or to `to`, and bar the ones that are left."""

    def rolled_back(state: State) -> State:
        if state.live is None:
            raise UsageError(f"No version of {model} is live in {environment}.")
        if to == state.live or (to is None and state.rolled_back):
            return state
        if not state.earlier or to not in (None, *state.earlier):
            choices = ", ".join(map(str, state.earlier)) or "none"
            raise RefusedError(
                f"A rollback goes to a version that was live in {environment} before and is not "
                f"barred. For {model} these are: {choices}. Promote another version instead."
            )
        position = state.earlier.index(to or state.earlier[-1])
        return replace(
            state,
            live=state.earlier[position],
            earlier=state.earlier[:position],
            barred=[*state.barred, state.live],
            rolled_back=True,
            paused=True,
        )

    find_version(Ledger.of(project), model)
    return change(project, environment, model, "rollback", rolled_back, urgent=True)


def change(
    project: Project,
    environment: str,
    model: str,
    action: str,
    decide: Callable[[State], State],
    urgent: bool = False,
    **facts: Any,
) -> Release:
    """Move the model to the state that `decide` makes of its present one.

    An ordinary change reaches every replica or is undone. An `urgent` one stays wherever it got to.
    """
    ledger = Ledger.of(project)
    # Whatever can be refused without a server is refused before one is started.
    decide(read_state(ledger, environment, model))
    with reachable(project, environment) as deployment, exclusive(deployment, model):
        before = read_state(ledger, environment, model)
        after = decide(before)
        rollout = Rollout(deployment, ledger, model)
        down = ", ".join(rollout.down)
        if down and not urgent:
            raise VlopsError(f"Nothing was changed, because {down} cannot be reached.")
        try:
            rollout.prepare(after)
            if after != before:
                facts = {"version": after.live, **facts}
                write_state(ledger, environment, model, after, action, **facts)
            rollout.switch(after)
        except (VlopsError, OSError) as error:
            if urgent or after == before:
                raise
            if read_state(ledger, environment, model) != before:
                facts = {"version": facts["version"], "reason": f"the {action} did not complete"}
                write_state(ledger, environment, model, before, "undo", **facts)
            # A replica that is still out of reach comes back on what the repository holds.
            with suppress(VlopsError, OSError):
                Rollout(deployment, ledger, model).apply(before)
            raise type(error)(f"The change was undone. {error}") from None
        rollout.clean(after)
    if down:
        raise VlopsError(
            f"The change is recorded and made, except on {down}, which cannot be reached. "
            "Restart that replica, or run the command again when it is back."
        )
    live, was_live = (f"{model}@{state.live}" if state.live else None for state in (after, before))
    return Release(model, environment, live, was_live)


def _grounds(
    project: Project, version: Version, environment: str, state: State, waiver: str | None
) -> dict[str, Any]:
    """What the ledger records as the reason why the version may go live."""
    from vlops.release.gate import standing_verdict  # A rollback has no time to import this.

    if waiver is not None:
        if not waiver.strip():
            raise UsageError("A waiver needs a reason.")
        return {"waiver": waiver}
    anyway = 'To promote it all the same, add --waive "REASON".'
    if version.number in state.barred:
        raise RefusedError(f"{version.ref} was withdrawn from {environment}. {anyway}")
    verdict = standing_verdict(project, version, environment)
    if verdict.outcome == "inconclusive":
        raise InconclusiveError(f"The gate could not settle {version.ref}. {anyway}")
    if verdict.outcome == "fail":
        raise RefusedError(f"{version.ref} failed the gate: see {verdict.report}. {anyway}")
    return {"verdict": verdict.basis}
