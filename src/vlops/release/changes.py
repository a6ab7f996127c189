"""The one way that a model's state in an environment changes.

A change loads its versions on every replica, then writes the ledger, then moves the traffic. Up to
the write nothing has happened; after it, the next command finishes what an interrupted one began.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vlops.core.errors import VlopsError
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.release.embedded import reachable
from vlops.release.environments import Deployment
from vlops.release.rollout import Rollout, exclusive
from vlops.release.settings import read_environment
from vlops.release.state import State, read_state, write_state


@dataclass(frozen=True)
class Release:
    """What a command did. The two states are equal if it changed nothing."""

    model: str
    environment: str
    before: State
    after: State


def change(
    project: Project,
    environment: str,
    model: str,
    action: str,
    decide: Callable[[State], State],
    facts: Mapping[str, Any] = {},
    urgent: bool = False,
) -> Release:
    """Move the model to the state that `decide` makes of its present one.

    An ordinary change reaches every replica or is undone. An `urgent` one stays wherever it got to.
    """
    ledger = Ledger.of(project)
    # Whatever can be refused without a server is refused before one is started.
    read_environment(project, environment)
    decide(read_state(ledger, environment, model))
    with reachable(project, environment) as deployment, exclusive(ledger, environment, model):
        before = read_state(ledger, environment, model)
        after = decide(before)
        facts = {"version": after.live, **facts}
        rollout = Rollout(deployment, ledger, model, urgent)
        if rollout.problems and not urgent:
            raise VlopsError(f"Nothing was changed. {' '.join(rollout.problems)}")
        recorded = False
        try:
            rollout.prepare(after)
            if after != before:
                write_state(ledger, environment, model, after, action, **facts)
                recorded = True
            rollout.switch(after)
        except (VlopsError, OSError) as error:
            if urgent or after == before:
                raise
            if recorded:
                write_state(ledger, environment, model, before, "undo", version=facts["version"])
                # The new version stays loaded for now, as requests may be waiting for it.
                if problems := _switch_back(deployment, ledger, model, before):
                    raise VlopsError(
                        f"The change failed: {error}\nUndoing it is recorded but incomplete: "
                        f"{problems}\nOnce that is mended, `vlops status` finishes it."
                    ) from None
            else:
                with suppress(VlopsError, OSError):
                    rollout.clean(before)
            raise type(error)(f"The change was undone. {error}") from None
        rollout.clean(after)
    if rollout.problems:
        raise VlopsError(
            "The change is recorded and made, except on some replicas. "
            f"{' '.join(rollout.problems)} "
            "Restart those, or run the command again when they are back."
        )
    return Release(model, environment, before, after)


def _switch_back(deployment: Deployment, ledger: Ledger, model: str, state: State) -> str:
    """Move the traffic back wherever that can be done, and say where it could not."""
    try:
        rollout = Rollout(deployment, ledger, model, urgent=True)
        rollout.switch(state)
    except (VlopsError, OSError) as error:
        return str(error)
    return " ".join(rollout.problems)
