"""Going back. This imports neither torch nor DVC, so it is quick and works when they do not."""

from dataclasses import replace

from vlops.core.errors import RefusedError, UsageError
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.ledger.takedowns import barring, refuse_if_barred
from vlops.ledger.versions import find_version
from vlops.release.changes import Release, change
from vlops.release.state import State, read_state


def rollback(
    project: Project, model: str, environment: str = "local", to: int | None = None
) -> Release:
    """Withdraw the canary if there is one, or else the live version, and bar it.

    The version that was live before comes back, or `to` if that is given.
    """
    seen = read_state(Ledger.of(project), environment, _known(project, model))

    def rolled_back(state: State) -> State:
        live = _require_live(state, model, environment)
        if to is None and live != seen.live and not state.rolled_back:
            raise RefusedError(
                f"{model}@{live} went live while this waited, so one step back would restore "
                f"{model}@{seen.live}. Name the version to go back to with --to N."
            )
        paused = replace(state, rolled_back=True, paused=True)
        if state.canary:
            paused = paused.barring(state.canary.version)
        if to == live or (to is None and (state.canary or state.rolled_back)):
            return paused if state.canary else state
        if not state.earlier:
            raise RefusedError(
                f"There is nothing to go back to: before {model}@{live}, no version that is not "
                f"barred was live in {environment}. Promote another version instead."
            )
        if to not in (None, *state.earlier):
            raise RefusedError(
                f"A rollback goes to a version that was live in {environment} before and is not "
                f"barred. For {model} these are: {', '.join(map(str, state.earlier))}."
            )
        position = state.earlier.index(to or state.earlier[-1])
        *earlier, target = state.earlier[: position + 1]
        ledger = Ledger.of(project)
        # A photo that has been taken down and trained away must not go live again.
        if not barring(ledger, find_version(ledger, f"{model}@{live}")):
            refuse_if_barred(ledger, find_version(ledger, f"{model}@{target}"))
        return replace(paused.barring(live), live=target, earlier=earlier)

    return change(project, environment, model, "rollback", rolled_back, urgent=True)


def resume(project: Project, model: str, environment: str = "local") -> Release:
    """Allow automatic promotion again after a rollback."""

    def resumed(state: State) -> State:
        _require_live(state, model, environment)
        return replace(state, paused=False, rolled_back=False)

    return change(project, environment, _known(project, model), "resume", resumed)


def _known(project: Project, model: str) -> str:
    if (name := find_version(Ledger.of(project), model).model) != model:
        raise UsageError(f"Name the model, {name}, without a version. `--to N` picks a version.")
    return name


def _require_live(state: State, model: str, environment: str) -> int:
    if state.live is None:
        raise UsageError(f"No version of {model} is live in {environment}.")
    return state.live
