"""Commands that list, ask and score models."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from vlops.cli.common import Json, Ref, current_project, show, table
from vlops.cli.model_output import describe_evaluation, describe_result, scores_table
from vlops.core.errors import RefusedError, UsageError

commands = typer.Typer()
models = typer.Typer(help="Recipes and versions.", invoke_without_command=True)
commands.add_typer(models, name="models")


@models.callback()
def list_by_default(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand is None:
        list_models(context, as_json)


@models.command("list")
def list_models(context: typer.Context, as_json: Json = False) -> None:
    """List the project's recipes and versions."""
    from vlops.core.recipes import recipe_files
    from vlops.core.settings import read_yaml
    from vlops.evaluation.showing.figures import figure
    from vlops.ledger.chain import Ledger
    from vlops.ledger.versions import list_versions
    from vlops.tasks import TASKS

    project = current_project(context)
    recipes = {
        n: read_yaml(path).get("description", "") for n, path in recipe_files(project).items()
    }
    versions = list_versions(Ledger.of(project))
    rows = [
        (
            version.ref,
            version.time[:16].replace("T", " "),
            version.provenance["evaluate"]["plan"]["split"],
            ", ".join(
                f"{task} {metric} {figure(metric, scores[metric])}"
                for task, scores in version.scores.items()
                for metric in TASKS[task].headline_metrics
            ),
        )
        for version in versions
    ]
    show(
        as_json,
        {"recipes": recipes, "versions": {version.ref: version.scores for version in versions}},
        table(("recipe", ""), recipes.items()),
        "",
        table(("version", "registered (UTC)", "split", "scores"), rows)
        if rows
        else "No versions yet.",
    )


@models.command("show")
def show_model(context: typer.Context, ref: Ref, as_json: Json = False) -> None:
    """Show a version's scores, and how to call it."""
    from vlops.ledger.chain import Ledger
    from vlops.ledger.versions import find_version
    from vlops.release.environments import find_deployment
    from vlops.serving.bundle import Manifest
    from vlops.serving.client import SCHEMA, curl_example
    from vlops.tasks import TASKS

    project = current_project(context)
    version = find_version(Ledger.of(project), ref)
    manifest = Manifest.read(project.store.fetch(version.bundle_key))
    takes = {task: TASKS[task].takes for task in manifest.tasks}
    address = {}
    with suppress(UsageError):  # The project need not have this environment.
        if (local := find_deployment(project, "local")).ports:
            address["address"] = local.address(local.ports.http)
    example = curl_example(version.model, manifest.tasks[-1], **address)
    facts = {"version": version.ref, "bundle": version.bundle, "scores": version.scores}
    show(
        as_json,
        facts | {"tasks": takes, "labels": manifest.labels, "schema": SCHEMA, "curl": example},
        f"Bundle {version.bundle[:12]}\n",
        *describe_evaluation(version.ref, version.provenance["evaluate"]),
        "",
        table(("task", "a request holds"), takes.items()),
        "",
        *(
            table((side, "type", "shape", ""), (tensor.values() for tensor in tensors))
            for side, tensors in SCHEMA.items()
        ),
        f"\n{example}",
    )


@commands.command()
def predict(
    context: typer.Context,
    ref: Ref,
    task: Annotated[str | None, typer.Option(help="Needed if the model has several.")] = None,
    images: Annotated[list[Path] | None, typer.Option("--image", metavar="FILE")] = None,
    texts: Annotated[list[str] | None, typer.Option("--text")] = None,
    file: Annotated[
        Path | None, typer.Option("--input", help="JSON Lines of `task`, `image` and `text`.")
    ] = None,
    env: Annotated[str | None, typer.Option(help="Ask this environment's Triton.")] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the result, as in out.png.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Ask a model, from its bundle or through Triton."""
    from vlops.orchestration import prediction

    project = current_project(context)
    if file is None:
        result = prediction.predict(project, ref, task, images or (), texts or (), env, draw)
        names = [image.name for image in images or ()]
        show(as_json, result, *describe_result(result, names, texts or [], draw))
        return
    if images or texts:
        raise UsageError("Give either --input, or --image and --text.")
    if draw:
        raise UsageError("--draw shows one request. Give it by --image and --text, not --input.")
    failures = 0
    for result in prediction.predict_file(project, ref, file, task, env):
        failures += "error" in result
        print(json.dumps(result, ensure_ascii=False))
    if failures:
        raise RefusedError(f"{failures} requests failed. Their lines in the output say why.")


@commands.command()
def evaluate(
    context: typer.Context,
    ref: Ref,
    data: Annotated[list[str], typer.Option(metavar="NAME[@N]", help="The dataset to score on.")],
    split: Literal["train", "val", "test"] = "test",
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page of the best and worst cases.")
    ] = None,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write the generated texts in COCO's caption format."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Score a version on a dataset."""
    from vlops.evaluation.versions import evaluate_version

    result = evaluate_version(current_project(context), ref, data, split, report, predictions)
    title = f"{result.version} on the {split} split of {', '.join(result.datasets)}"
    written = (f"Wrote {path}" for path in result.files)
    show(as_json, result, title, scores_table(result.scores), *written)
