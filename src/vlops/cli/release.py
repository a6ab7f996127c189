"""Commands that serve versions, and decide which of them is live."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from vlops.cli.common import Json, Ref, current_project, show
from vlops.cli.status import describe_status
from vlops.core.errors import InconclusiveError, RefusedError, UsageError, VlopsError

if TYPE_CHECKING:
    from vlops.monitoring.watch import Decision
    from vlops.release.changes import Release
    from vlops.release.gate import Verdict
    from vlops.release.promotion import Unattended

commands = typer.Typer()

Env = Annotated[str, typer.Option("--env", help="An environment from environments.yaml.")]
Model = Annotated[str, typer.Argument(metavar="NAME", help="A model.")]

EXIT_CODES = {
    "pass": 0,
    "fail": RefusedError.exit_code,
    "inconclusive": InconclusiveError.exit_code,
}


@commands.command()
def serve(
    context: typer.Context,
    env: Env = "local",
    free_ports: Annotated[bool, typer.Option("--free-ports", help="Pick unused ports.")] = False,
    as_json: Json = False,
) -> None:
    """Run Triton with whatever is live in the environment, until Ctrl-C."""
    from vlops.release.embedded import running_triton

    with (
        suppress(KeyboardInterrupt),
        running_triton(current_project(context), env, free_ports, monitored=True) as server,
    ):
        addresses = {name: server.deployment.address(port) for name, port in server.ports}
        result = addresses | {"prometheus": server.deployment.prometheus, "log": server.log}
        title = f"Triton is serving {env}. Ctrl-C stops it; `vlops status` shows what is live."
        show(as_json, result, title, *(f"  {k:<15}{v}" for k, v in result.items() if v))
        sys.stdout.flush()
        server.wait()


@commands.command()
def gate(context: typer.Context, ref: Ref, env: Env = "local", as_json: Json = False) -> None:
    """Judge a version against the one that is live, on held-out records."""
    from vlops.release.gate import run_gate

    verdict = run_gate(current_project(context), ref, env)
    hint = f"`vlops promote {verdict.ref}{_option(env)}` makes it live."
    hints = [hint] if verdict.outcome == "pass" else []
    show(as_json, verdict, *describe_verdict(verdict), *hints)
    raise typer.Exit(EXIT_CODES[verdict.outcome])


@commands.command()
def promote(
    context: typer.Context,
    ref: Ref,
    env: Env = "local",
    waive: Annotated[
        str | None, typer.Option(metavar="REASON", help="Promote without a pass, and record why.")
    ] = None,
    canary: Annotated[bool, typer.Option(help="Run the environment's canary, if any.")] = True,
    unattended: Annotated[
        bool,
        typer.Option("--unattended", help="Gate it first, and act only where `automatic` is set."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Make a version live, once it has passed the gate."""
    from vlops.release import promotion
    from vlops.release.environments import find_deployment

    project = current_project(context)
    if not unattended:
        release = promotion.promote(project, ref, env, waive, canary)
        deployment = find_deployment(project, env)
        is_stopped = deployment.settings.embedded and not deployment.ports
        hints = (
            [f"No Triton is running. `vlops serve{_option(env)}` starts one."] if is_stopped else []
        )
        show(as_json, release, _describe_release(release), *hints)
        return
    if waive is not None or not canary:
        raise UsageError("Only a person may waive the gate or the canary. Leave out --unattended.")
    result = promotion.promote_unattended(project, ref, env)
    show(as_json, result, *_describe_unattended(result))
    if result.verdict:
        raise typer.Exit(EXIT_CODES["fail" if result.refused else result.verdict.outcome])


@commands.command()
def rollback(
    context: typer.Context,
    model: Model,
    env: Env = "local",
    to: Annotated[int | None, typer.Option(metavar="N", help="A version that was live.")] = None,
    as_json: Json = False,
) -> None:
    """Go back to the version that was live before, and bar the one that is withdrawn."""
    from vlops.release.rollback import rollback

    release = rollback(current_project(context), model, env, to)
    further = release.after.earlier[-1:] if release.after.live == release.before.live else []
    hints = [f"To go further back, add --to {number}." for number in further]
    if release.after.barred != release.before.barred:
        hints.append(
            f"{model}@{release.after.barred[-1]} is barred, and automatic promotion is paused "
            f"until `vlops resume {model}{_option(env)}`."
        )
    show(as_json, release, _describe_release(release), *hints)


@commands.command()
def resume(context: typer.Context, model: Model, env: Env = "local", as_json: Json = False) -> None:
    """Allow automatic promotion again after a rollback."""
    from vlops.release.rollback import resume

    release = resume(current_project(context), model, env)
    show(as_json, release, f"Automatic promotion of {model} in {env} is not paused.")


@commands.command()
def hold(
    context: typer.Context,
    ref: Ref,
    holder: Annotated[str, typer.Option("--for", metavar="NAME", help="Who needs the version.")],
    env: Env = "local",
    end: Annotated[bool, typer.Option("--end", help="End the hold.")] = False,
    as_json: Json = False,
) -> None:
    """Keep a version answering the requests that name it, as a search index needs."""
    from vlops.release.holds import hold

    release = hold(current_project(context), ref, env, holder, end)
    number = release.after.held.get(holder)
    show(
        as_json, release, f"{holder} holds {f'{release.model}@{number}' if number else 'nothing'}."
    )


@commands.command()
def status(
    context: typer.Context,
    env: Annotated[str | None, typer.Option("--env", help="Only this environment.")] = None,
    as_json: Json = False,
) -> None:
    """Show what is live where, and how its requests are faring."""
    from vlops.monitoring.status import read_status

    result = read_status(current_project(context), env)
    show(as_json, result, *describe_status(result))


@commands.command()
def watch(
    context: typer.Context,
    env: Env = "local",
    once: Annotated[bool, typer.Option("--once", help="Look once and exit, as for cron.")] = False,
    every: Annotated[float, typer.Option(metavar="SECONDS", min=1, help="Between looks.")] = 60,
    as_json: Json = False,
) -> None:
    """Retrain live models on new data, on lasting drift, or when they score worse."""
    from vlops.monitoring.watch import watch_once

    project, shown = current_project(context), None
    while True:
        try:
            decisions = list(watch_once(project, env))
        except (VlopsError, OSError) as error:
            if once or shown is None:
                raise
            print(f"Error: {error}", file=sys.stderr)
            decisions = shown
        if decisions != shown:
            parts = [part for decision in decisions for part in _describe_decision(decision)]
            show(as_json, decisions, *parts or [f"Nothing is live in {env}."])
            sys.stdout.flush()
        if once:
            failed = any(decision.action == "error" for decision in decisions)
            raise typer.Exit(VlopsError.exit_code if failed else 0)
        shown = decisions
        time.sleep(every)


def describe_verdict(verdict: Verdict) -> list[RenderableType]:
    from vlops.release.report import lines

    # Slices that no rule names may be many. The report has them all.
    checks = [c for c in verdict.checks if (c.rule, c.outcome) != ("no_clear_loss", "pass")]
    parts: list[RenderableType] = [
        *lines(checks),
        f"{verdict.ref} for {verdict.environment}: {verdict.outcome}. Report: {verdict.report}",
    ]
    if verdict.outcome == "inconclusive" and verdict.more_examples:
        parts.append(f"About {verdict.more_examples} more test records would settle it.")
    return parts


def _option(env: str) -> str:
    return "" if env == "local" else f" --env {env}"


def _describe_release(release: Release) -> str:
    model, before, after = release.model, release.before, release.after
    verb = "stays" if before.live == after.live else "is"
    text = f"{model}@{after.live} {verb} live in {release.environment}"
    if before.live not in (None, after.live):
        text += f", in place of {model}@{before.live}"
    elif before.canary and not after.canary:
        text += f", and the canary, {model}@{before.canary.version}, is withdrawn"
    return text + "."


def _describe_unattended(result: Unattended) -> Iterator[RenderableType]:
    if result.verdict:
        yield from describe_verdict(result.verdict)
    if result.skipped:
        yield f"{result.version} was not promoted: {result.skipped}."
    if result.release:
        yield _describe_release(result.release)


def _describe_decision(decision: Decision) -> Iterator[RenderableType]:
    advice = {
        "none": "no reason to retrain",
        "ask for labels": "needs new labels; add some of its recent inputs with `vlops data add`",
        "wait": "not retrained yet",
        "retrain": "retrained",
        "error": "failed",
    }
    yield f"{decision.model}: {advice[decision.action]}"
    yield from (f"  {reason}" for reason in decision.reasons)
    for result in decision.versions:
        yield from _describe_unattended(result)
