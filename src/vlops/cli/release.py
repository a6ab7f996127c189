"""Commands that serve versions, and decide which of them is live."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from vlops.cli.common import Json, current_project, show, table
from vlops.core.errors import InconclusiveError, RefusedError

if TYPE_CHECKING:
    from vlops.monitoring.status import EnvironmentStatus, ModelStatus, Status, VersionStatus
    from vlops.release.gate import Verdict
    from vlops.release.promotion import Release

commands = typer.Typer()

Env = Annotated[str, typer.Option("--env", help="An environment from environments.yaml.")]
Ref = Annotated[str, typer.Argument(metavar="NAME[@N]", help="A version, or a model's newest.")]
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
    import sys

    from vlops.release.embedded import running_triton

    with (
        suppress(KeyboardInterrupt),
        running_triton(current_project(context), env, free_ports) as server,
    ):
        addresses = {name: server.deployment.address(port) for name, port in server.ports}
        del addresses["prometheus"]
        result = {"environment": env, **addresses, "log": server.log}
        title = f"Triton is serving {env}. Ctrl-C stops it; `vlops status` shows what is live."
        show(as_json, result, title, *(f"  {k:<15}{v}" for k, v in list(result.items())[1:]))
        sys.stdout.flush()
        server.wait()


@commands.command()
def gate(context: typer.Context, ref: Ref, env: Env = "local", as_json: Json = False) -> None:
    """Judge a version against the one that is live, on held-out records."""
    from vlops.release.gate import run_gate

    verdict = run_gate(current_project(context), ref, env)
    show(as_json, verdict, *describe_verdict(verdict))
    raise typer.Exit(EXIT_CODES[verdict.outcome])


@commands.command()
def promote(
    context: typer.Context,
    ref: Ref,
    env: Env = "local",
    waive: Annotated[
        str | None, typer.Option(metavar="REASON", help="Promote without a pass, and record why.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a version live, once it has passed the gate."""
    from vlops.release import promotion

    release = promotion.promote(current_project(context), ref, env, waive)
    show(as_json, release, _describe_release(release))


@commands.command()
def rollback(
    context: typer.Context,
    model: Model,
    env: Env = "local",
    to: Annotated[int | None, typer.Option(metavar="N", help="A version that was live.")] = None,
    as_json: Json = False,
) -> None:
    """Go back to the version that was live before, and bar the one that is withdrawn."""
    from vlops.release import promotion

    release = promotion.rollback(current_project(context), model, env, to)
    show(as_json, release, _describe_release(release))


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


def describe_verdict(verdict: "Verdict") -> list[RenderableType]:
    from vlops.release.report import HEADER, cells

    # Slices that no rule names may be many. The report has them all.
    checks = [c for c in verdict.checks if (c.rule, c.outcome) != ("no_clear_loss", "pass")]
    parts: list[RenderableType] = [
        table(HEADER, map(cells, checks)),
        f"{verdict.ref} for {verdict.environment}: {verdict.outcome}. Report: {verdict.report}",
    ]
    if verdict.outcome == "inconclusive" and verdict.more_examples:
        parts.append(f"About {verdict.more_examples} more test records would settle it.")
    return parts


def describe_status(status: "Status") -> list[RenderableType]:
    return [part for one in status.environments for part in _describe_environment(one)]


def _describe_environment(status: "EnvironmentStatus") -> list[RenderableType]:
    replicas = ", ".join(f"{address} is {state}" for address, state in status.replicas.items())
    where = f"Triton's gRPC at {replicas}" if replicas else "Triton is stopped"
    http = f", HTTP at {status.http}" if status.http else ""
    title = f"{status.environment}: {status.problem or where + http}"
    if not status.models:
        return [title, "Nothing is live. `vlops gate` and `vlops promote` release a version."]
    header = ("version", "role", "requests", "errors", "mean ms", "p95 ms", "queue ms", "batch")
    rows = [_version_row(version) for model in status.models for version in model.versions]
    return [title, table(header, rows), *(note for m in status.models for note in _notes(m))]


def _version_row(status: "VersionStatus") -> list[str]:
    def figure(value: float | None, style: str) -> str:
        if value is None:
            return "-" if status.requests == 0 else "unknown"
        return format(value, style)

    errors = ", ".join(f"{count} {cause}" for cause, count in (status.errors or {}).items())
    return [
        *(status.version, status.role, figure(status.requests, "d")),
        "unknown" if status.errors is None else errors or "0",
        *(figure(status.mean_ms, ".1f"), figure(status.p95_ms, "g")),
        *(figure(status.queue_ms, ".1f"), figure(status.batch_size, ".1f")),
    ]


def _notes(status: "ModelStatus") -> list[str]:
    notes = []
    if status.disagreeing:
        notes.append(f"{', '.join(status.disagreeing)} does not serve {status.model} as recorded.")
    if status.state.barred:
        notes.append(f"Barred: {', '.join(f'{status.model}@{n}' for n in status.state.barred)}.")
    return notes


def _describe_release(release: "Release") -> str:
    if release.live == release.was_live:
        return f"{release.live} stays live in {release.environment}."
    replaced = f", in place of {release.was_live}" if release.was_live else ""
    return f"{release.live} is live in {release.environment}{replaced}."
