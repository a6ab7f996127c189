"""Commands that make a project and run its stages."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from vlops.cli.common import Json, current_project, show, table
from vlops.cli.models import describe_evaluation

commands = typer.Typer()
pipeline = typer.Typer(help="The Kubeflow pipeline.", no_args_is_help=True)
commands.add_typer(pipeline, name="pipeline")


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
    on: Literal["local", "kfp-local"] = "local",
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
    result = runs.run(project, stage, model=model, changes=changes or (), on=on)
    evaluations = result.evaluations.items()
    versions = [part for ref, one in evaluations for part in ("", *describe_evaluation(ref, one))]
    summary = {"stages": result.stages, "versions": {r: one["scores"] for r, one in evaluations}}
    show(as_json, summary, table(("stage", ""), result.stages.items()), *versions)


@pipeline.command("compile")
def compile_pipeline(
    context: typer.Context,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE")],
    image: Annotated[str | None, typer.Option(help="The image that the tasks run in.")] = None,
    as_json: Json = False,
) -> None:
    """Write the retraining pipeline as Kubeflow's IR."""
    from vlops.orchestration import kubeflow

    stages = kubeflow.compile_pipeline(current_project(context), output, image=image)
    show(as_json, {"file": output, "stages": stages}, f"Wrote {output}, with {len(stages)} tasks.")


@commands.command(hidden=True)
def stage(context: typer.Context, name: str, model: str) -> None:
    """Run one stage. dvc.yaml calls this."""
    from vlops.orchestration.stages import run_stage

    run_stage(current_project(context), name, model)


@commands.command(hidden=True)
def task(name: str, remote: str, snapshot: str, upstream: str) -> None:
    """Run one stage in an empty folder and print its dvc.lock. Components call this."""
    from vlops.orchestration.tasks import run_task

    show(True, run_task(name, remote, snapshot, upstream))
