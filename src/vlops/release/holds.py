"""Keeping a version in service for a search index, whose embeddings fit no other version's."""

from dataclasses import replace

from vlops.core.errors import RefusedError
from vlops.core.project import Project
from vlops.core.settings import check_name
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version
from vlops.release.changes import Release, change
from vlops.release.state import State


def hold(project: Project, ref: str, environment: str, holder: str, end: bool = False) -> Release:
    """Go on answering requests that name this version, whatever is promoted or rolled back.

    It lasts until `holder` holds another version of the model, or asks to `end` it.
    """
    version = find_version(Ledger.of(project), ref)
    check_name("holder", holder)

    def held(state: State) -> State:
        others = {name: number for name, number in state.held.items() if name != holder}
        if end:
            return replace(state, held=others)
        if version.number not in (state.live, *state.earlier, *state.held.values()):
            raise RefusedError(f"{version.ref} is not released in {environment}. Promote it first.")
        return replace(state, held=others | {holder: version.number})

    action = "end hold" if end else "hold"
    facts = {"version": version.number, "holder": holder}
    return change(project, environment, version.model, action, held, facts)
