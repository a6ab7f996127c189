"""`vlops demo`: the whole job, as the same calls that the other commands make."""

import random
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType
from rich.rule import Rule

from vlops.cli.audit_output import describe_lineage
from vlops.cli.common import Json, show, table
from vlops.cli.model_output import scores_table
from vlops.cli.release import describe_verdict
from vlops.cli.status import describe_status
from vlops.core.errors import UsageError
from vlops.core.project import Project

commands = typer.Typer()

MODEL = "scenes"
SCENES = 3000


@commands.command()
def demo(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path("demo"),
    as_json: Json = False,
) -> None:
    """Do the whole job on generated scenes: from labelled pictures to answers from Triton."""
    from vlops import api
    from vlops.core.recipes import read_models
    from vlops.data.scenes import write_scenes
    from vlops.release.install import install_triton

    def step(title: str, *parts: RenderableType) -> None:
        if not as_json:
            show(False, None, "", Rule(title, align="left"), *parts)

    folder = context.obj / folder
    project = api.init_project(folder, name=MODEL)
    if MODEL not in read_models(project):
        raise UsageError(f"{folder} is another project. Give the demo a folder of its own.")
    install_triton()

    labels = write_scenes(project.root / "scenes", SCENES)
    dataset = api.add_dataset(project, MODEL, labels).dataset
    step("Data", f"{SCENES} labelled pictures in {folder / 'scenes'} are now {dataset.ref}.")

    [version] = api.run(project, model=MODEL, changes=["size=tiny"]).versions
    step(f"Scores of {version.ref}", scores_table(version.provenance["evaluate"]["scores"]))

    verdict = api.run_gate(project, version.ref, "local")
    step("Gate", *describe_verdict(verdict))

    with api.running_triton(project, free_ports=True):
        api.promote(project, version.ref, "local")
        answers = _ask_about_a_new_scene(project)
        rows = [(*list(one.values())[:3], f"{one['confidence']:.1%}") for one in answers]
        header = ("question", "truth", "answer", "confidence")
        step(f"Triton's answers about {folder / 'unseen.png'}", table(header, rows))
        status = api.read_status(project)
        step("Triton's metrics", *describe_status(status))

    facts = api.lineage(project, version.ref)
    step("Lineage", describe_lineage(facts))
    step(
        "Triton has stopped. Try next",
        f"  cd {shlex.quote(str(folder))}",
        f"  vlops predict {MODEL} --task vqa --image unseen.png --text 'How many shapes?'",
        f"  vlops run --set finetune.steps=1000 && vlops gate {MODEL}",
        "  vlops serve",
        "  head scenes/labels.jsonl    # the kind of file to bring to `vlops data add`",
    )
    if as_json:
        show(True, {"answers": answers, "gate": verdict, "status": status, "lineage": facts})


def _ask_about_a_new_scene(project: Project) -> list[dict[str, Any]]:
    from vlops import api
    from vlops.data.scenes import draw_scene, questions, random_scene

    rng = random.Random("unseen")
    things, picture = random_scene(rng), project.root / "unseen.png"
    draw_scene(things, rng).save(picture)
    truths = dict(questions(things))
    answers = api.predict(project, MODEL, "vqa", [picture], list(truths), "local")["answers"]
    return [
        {
            "question": question,
            "truth": truth,
            "answer": one["answer"],
            "confidence": one["confidence"],
        }
        for (question, truth), one in zip(truths.items(), answers, strict=True)
    ]
