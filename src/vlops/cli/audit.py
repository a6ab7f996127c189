"""Commands that answer an auditor's questions, and those that erase."""

from pathlib import Path
from typing import Annotated

import typer

from vlops.cli import audit_output as output
from vlops.cli.common import Json, Ref, current_project, show
from vlops.core.errors import InconclusiveError, RefusedError, UsageError

commands = typer.Typer()
audit = typer.Typer(help="Trace versions and photos, and check the record.", no_args_is_help=True)
commands.add_typer(audit, name="audit")

Photo = Annotated[str, typer.Argument(metavar="FILE", help="An image, or its SHA-256.")]
Apply = Annotated[bool, typer.Option("--apply", help="Carry the plan out. It cannot be undone.")]


@audit.command()
def model(context: typer.Context, ref: Ref, as_json: Json = False) -> None:
    """Show the data, settings and code that made a version, and its gates and releases."""
    from vlops.audit.lineage import lineage

    facts = lineage(current_project(context), ref)
    show(as_json, facts, output.describe_lineage(facts))


@audit.command()
def diff(context: typer.Context, before: str, after: str, as_json: Json = False) -> None:
    """Say why two versions differ."""
    from vlops.audit.comparison import compare_versions

    comparison = compare_versions(current_project(context), before, after)
    show(as_json, comparison, *output.describe_comparison(comparison))


@audit.command()
def image(context: typer.Context, file: Photo, as_json: Json = False) -> None:
    """Find a photo's copies, the versions that used them, and when those were live."""
    from vlops.audit.images import trace_image

    trace = trace_image(current_project(context), file)
    show(as_json, trace, *output.describe_trace(trace))


@audit.command()
def log(
    context: typer.Context,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    environment: Annotated[str | None, typer.Option("--env", help="Only this one.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Say what was live then. UTC by default.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List who did what, and when."""
    from vlops.audit.history import read_log, served_at, stamp

    project = current_project(context)
    if at is None:
        events = read_log(project, model, environment)
        show(as_json, events, "\n".join(output.describe_event(vars(event)) for event in events))
        return
    periods = served_at(project, at, model, environment)
    lines = [f"{one.version}: {output.describe_period(vars(one))}" for one in periods]
    show(as_json, periods, output.listing(f"Served at {stamp(at)}", lines))


@audit.command()
def verify(
    context: typer.Context,
    head: Annotated[
        str | None, typer.Option(help="An earlier head, which the ledger must still hold.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the ledger's chain, every stored byte, and what each replica serves."""
    from vlops.audit import verification

    result = verification.verify(current_project(context), head)
    show(as_json, result, *output.describe_verification(result))
    if result.problems:
        raise RefusedError("The verification failed.")


@audit.command()
def report(
    context: typer.Context,
    ref: Annotated[
        str | None, typer.Argument(metavar="[NAME[@N]]", help="By default, each model's newest.")
    ] = None,
    folder: Annotated[Path | None, typer.Option("-o", "--output", metavar="DIR")] = None,
    as_json: Json = False,
) -> None:
    """Write a version's HTML report, model card and CycloneDX bill of materials."""
    from vlops.audit.report import write_reports
    from vlops.ledger.chain import Ledger

    project = current_project(context)
    refs = [ref] if ref else sorted({e.subject for e in Ledger.of(project).entries("version")})
    if not refs:
        raise UsageError("There is no version to report on. `vlops run` registers one.")
    folder = folder or project.state / "audit"
    files = [str(file) for one in refs for file in write_reports(project, one, folder)]
    show(as_json, files, *files)


@commands.command()
def reproduce(
    context: typer.Context,
    ref: Ref,
    folder: Annotated[Path | None, typer.Option("--into", metavar="DIR")] = None,
    as_json: Json = False,
) -> None:
    """Train a version again in a new folder, and compare the weights."""
    from vlops.audit.reproduction import reproduce_version

    result = reproduce_version(current_project(context), ref, folder)
    show(as_json, vars(result) | {"same": result.same}, *output.describe_reproduction(result))
    if not result.same and (result.erased or result.changed):
        raise InconclusiveError("The weights differ, but so did the conditions.")
    if not result.same:
        raise RefusedError("The weights differ. Another CPU, or any GPU, can be the cause.")


@commands.command()
def takedown(
    context: typer.Context,
    file: Photo,
    apply: Apply = False,
    reason: Annotated[str, typer.Option(help="Kept in the ledger for good: name nobody.")] = "",
    as_json: Json = False,
) -> None:
    """Erase a photo and its copies, and bar the versions that learnt from it."""
    from vlops.audit.takedown import take_down

    result = take_down(current_project(context), file, apply, reason)
    show(as_json, result, *output.describe_takedown(result))


@commands.command()
def gc(
    context: typer.Context,
    apply: Apply = False,
    days: Annotated[
        float, typer.Option(min=0, max=36500, help="Keep versions that are newer than this.")
    ] = 7,
    as_json: Json = False,
) -> None:
    """Free the weights, features and stage results that nothing needs."""
    from vlops.audit.cleanup import collect_garbage

    result = collect_garbage(current_project(context), apply, days)
    show(as_json, result, *output.describe_cleanup(result))
