"""Commands that make a project and run its stages."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from vlops.cli.common import Json, current_project, show, table
from vlops.cli.model_output import describe_evaluation
from vlops.core.errors import VlopsError
from vlops.core.project import Runner

commands = typer.Typer()


@commands.command()
def init(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    recipe: Annotated[str, typer.Option("--model", metavar="RECIPE")] = "albef",
    name: Annotated[str | None, typer.Option(help="The model's name, if not the folder's.")] = None,
    as_json: Json = False,
) -> None:
    """Make a new project."""
    from vlops.core.recipes import read_models
    from vlops.orchestration.init import init_project

    project = init_project(context.obj / folder, recipe, name)
    models = list(read_models(project))
    show(
        as_json,
        {"project": project.root, "models": models},
        f"{project.root} is a project, with the model {', '.join(models)}. Next:",
        f"  cd {shlex.quote(str(context.obj / folder))}",
        "  vlops data add photos LABELS_FILE --images IMAGE_FOLDER",
        "  vlops run",
    )


@commands.command()
def run(
    context: typer.Context,
    stage: Annotated[str, typer.Argument(help="The last stage to run.")] = "register",
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting in params.yaml."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would run, and why.")
    ] = False,
    on: Annotated[Runner, typer.Option(help="Where the stages run.")] = "local",
    wait: Annotated[bool, typer.Option(help="With --on kubeflow: wait for the results.")] = True,
    as_json: Json = False,
) -> None:
    """Train, export, score and register whatever is out of date."""
    from vlops.orchestration import runs

    project = current_project(context)
    if dry_run:
        reasons = runs.preview(project, stage, model=model, changes=changes or ())
        rows = [(name, "\n".join(why) or "up to date") for name, why in reasons.items()]
        show(as_json, reasons, table(("stage", "would run because"), rows))
        return
    result = runs.run(project, stage, model=model, changes=changes or (), on=on, wait=wait)
    if not result.stages:
        text = f"Started {result.link}\n`vlops pipeline fetch {result.id}` brings the results back."
        show(as_json, {"run": result.id, "link": result.link}, text)
        return
    evaluations = result.evaluations.items()
    versions = [part for ref, one in evaluations for part in ("", *describe_evaluation(ref, one))]
    summary = {"stages": result.stages, "versions": {r: one["scores"] for r, one in evaluations}}
    steps = [f"\nNext: vlops gate {ref}" for ref in result.evaluations]
    show(as_json, summary, table(("stage", "outcome"), result.stages.items()), *versions, *steps)


@commands.command(hidden=True)
def stage(context: typer.Context, name: str, model: str) -> None:
    """Run one stage. dvc.yaml calls this."""
    from vlops.orchestration.stages import run_stage

    try:
        run_stage(current_project(context), name, model)
    except VlopsError as error:
        # A task sees only the exit code. Under torchrun, the first process to fail knows why.
        if (file := os.environ.get("VLOPS_REASON_FILE")) and not Path(file).exists():
            Path(file).write_text(str(error), "utf-8")
        raise
