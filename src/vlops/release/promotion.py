"""Making a version live, once it has shown that it may be."""

from dataclasses import dataclass, replace
from typing import Any

from vlops.core.errors import InconclusiveError, RefusedError, UsageError
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.ledger.takedowns import refuse_if_barred
from vlops.ledger.versions import Version, find_version
from vlops.release.canary import on_trial
from vlops.release.changes import Release, change
from vlops.release.gate import Verdict, run_gate, standing_verdict
from vlops.release.settings import read_environment
from vlops.release.state import State, read_state, without


@dataclass(frozen=True)
class Unattended:
    """What came of a new version that nobody was there to release."""

    version: str
    environment: str
    # Why it was not promoted, unless the verdict says why.
    skipped: str | None = None
    verdict: Verdict | None = None
    release: Release | None = None
    # Whether it passed the gate and was stopped after that, as by its canary.
    refused: bool = False


def promote(
    project: Project,
    ref: str,
    environment: str = "local",
    waiver: str | None = None,
    canary: bool = True,
) -> Release:
    """Make a version live, if it has passed the gate or `waiver` says why it need not.

    Where the environment has a canary and `canary` allows it, this returns when that has ended.
    """
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    model, number = version.model, version.number
    plan = read_environment(project, environment).canary
    before = read_state(ledger, environment, model)
    if before.live == number:
        return change(project, environment, model, "promote", lambda state: state)
    refuse_if_barred(ledger, version)
    grounds = _grounds(project, version, environment, before, waiver)

    def promoted(state: State) -> State:
        state.require_open_to(version, since=before)
        refuse_if_barred(ledger, version)  # A takedown may have come during the canary.
        return replace(
            state,
            live=number,
            canary=None,
            earlier=without([*state.earlier, state.live] if state.live else [], number),
            barred=without(state.barred, number),
            rolled_back=False,
        )

    if plan and before.live and canary:
        with on_trial(project, version, environment, plan, before, grounds) as evidence:
            return change(project, environment, model, "promote", promoted, grounds | evidence)
    skipped = {"canary": "skipped"} if plan and before.live else {}
    return change(project, environment, model, "promote", promoted, grounds | skipped)


def promote_unattended(project: Project, ref: str, environment: str) -> Unattended:
    """Gate a version and promote it if it passes, provided that the environment allows it."""
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)

    def obstacle() -> str | None:
        state = read_state(ledger, environment, version.model)
        obstacles = {
            f"{environment} does not have `automatic: true`": not automatic,
            "a rollback paused automatic promotion until `vlops resume`": state.paused,
            "it was withdrawn": version.number in state.barred,
            "it, or a newer version, is live": version.number <= (state.live or 0),
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    automatic = read_environment(project, environment).automatic
    verdict = None if obstacle() else run_gate(project, version.ref, environment)
    # A gate takes a while, and somebody may have rolled back meanwhile.
    result = Unattended(version.ref, environment, obstacle(), verdict)
    if result.skipped or not verdict or verdict.outcome != "pass":
        return result
    try:
        return replace(result, release=promote(project, version.ref, environment))
    except (RefusedError, InconclusiveError) as error:
        return replace(result, skipped=str(error).removesuffix("."), refused=True)


def _grounds(
    project: Project, version: Version, environment: str, state: State, waiver: str | None
) -> dict[str, Any]:
    """What the ledger records as the reason why the version may go live."""
    if waiver is not None:
        if not waiver.strip():
            raise UsageError("A waiver needs a reason.")
        return {"waiver": waiver}
    anyway = 'To promote it all the same, add --waive "REASON".'
    if version.number in state.barred:
        raise RefusedError(f"{version.ref} was withdrawn from {environment}. {anyway}")
    verdict = standing_verdict(project, version, environment)
    if verdict.outcome == "inconclusive":
        count = verdict.more_examples
        hint = f"; about {count:,} more test records would" if count else f": see {verdict.report}"
        raise InconclusiveError(f"The gate could not settle {version.ref}{hint}. {anyway}")
    if verdict.outcome == "fail":
        raise RefusedError(f"{version.ref} failed the gate: see {verdict.report}. {anyway}")
    return {"verdict": verdict.basis}
