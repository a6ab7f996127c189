"""The command that studies a model's explanations."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

from vlops.cli.common import Json, Ref, current_project, show, table

commands = typer.Typer()


@commands.command()
def study(
    context: typer.Context,
    ref: Ref,
    data: Annotated[list[str], typer.Option(metavar="NAME[@N]", help="The dataset to study on.")],
    split: Literal["train", "val", "test"] = "test",
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a model or a count: queries=50."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge a version's explanations by BERTScore, explain-predict and a retrieval attack."""
    from vlops.evaluation.explanations.settings import StudySettings
    from vlops.evaluation.explanations.versions import study_version
    from vlops.orchestration.params import parse_changes

    settings = StudySettings.parse(parse_changes(changes or []), "--set")
    result = study_version(current_project(context), ref, data, split, settings)
    rows = (
        (name, metric, "-" if row["value"] is None else f"{row['value']:.1%}", row["count"])
        for name, metrics in result["scores"].items()
        for metric, row in metrics.items()
    )
    show(
        as_json,
        result,
        f"{result['version']} on the {split} split of {', '.join(result['datasets'])}",
        table(("evaluation", "metric", "score", "count"), rows),
        *_notes(result),
    )


def _notes(result: dict[str, Any]) -> Iterator[str]:
    if "attack" in result["scores"]:
        yield "In the attack, lower is less biased."
    if result["unexplained"]:
        yield f"{result['unexplained']} of the answers came with no explanation."
    for name, reason in result["left_out"].items():
        yield f"{name} was left out. {reason}"
