"""A plan holds all that decides one stage's result, with every name resolved to content.

Each stage depends on its own plan file, so DVC reruns exactly the stages whose plans changed.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlops.core.architecture import Architecture
from vlops.core.code import installed_digest
from vlops.core.errors import UsageError
from vlops.core.files import file_digests
from vlops.core.pretrained import revision_of
from vlops.core.project import Project
from vlops.core.recipes import Draw, Phase, Recipe, resolve_recipe
from vlops.data.datasets import dataset_names, open_dataset
from vlops.orchestration.fitness import check_fitness, check_names
from vlops.tasks import TASKS

Plan = dict[str, Any]

MAY_DIFFER_FROM_PARENT = ("dropout", "feature_dropout", "max_labels", "text.frozen_layers")


def stage_folder(project: Project, model: str, stage: str) -> Path:
    return project.root / "runs" / model / stage


def make_plans(project: Project, model: str, settings: Any) -> dict[str, Plan]:
    """Each stage's plan. Whatever is wrong in the settings is found here, before any long work."""
    recipe = resolve_recipe(project, model, settings)
    check_names(recipe)
    taught = [
        *recipe.tasks,
        *(one for task in recipe.tasks for one in TASKS[task].also_learns_from),
    ]
    phases = {
        "pretrain": _resolve_phases(project, model, "pretrain", recipe.pretrain, list(TASKS)),
        "finetune": _resolve_phases(project, model, "finetune", recipe.finetune, taught),
    }
    datasets = {
        stage: _digests(project, [ref for phase in some for ref in phase["data"]])
        for stage, some in phases.items()
    }
    trained_on = [*phases["pretrain"], *phases["finetune"]]
    draws = {
        stage: [Draw(**draw) for phase in some for draw in phase["mix"].values()]
        for stage, some in phases.items()
    }
    check_fitness(recipe, draws["pretrain"], draws["finetune"], own_tasks="tasks" in settings)
    scored_on = recipe.evaluate.data or (trained_on[-1]["data"] if trained_on else None)
    datasets["evaluate"] = _digests(project, _named(project, model, "evaluate", scored_on))
    parent, inherited_data = _parent(project, recipe)

    description: dict[str, Any] = {
        "architecture": recipe.architecture.model_dump(),
        "revisions": {
            name: revision_of(name, project.root, recipe.revisions.get(name))
            for name in recipe.checkpoints
        },
    }
    training = {
        stage: {
            **description,
            "seed": recipe.seed,
            "phases": phases[stage],
            "datasets": datasets[stage],
            "code": installed_digest("preprocessing", "training"),
        }
        for stage in phases
    }
    if not any(TASKS[draw.task].labelled for draw in draws["pretrain"]):
        training["pretrain"]["architecture"] = recipe.architecture.model_dump(
            exclude={"max_labels"}
        )
    vision, revisions = recipe.vision, description["revisions"]
    return {
        "validate": {
            "datasets": {ref: one for some in datasets.values() for ref, one in some.items()},
            "trained_on": sorted({*datasets["pretrain"], *datasets["finetune"], *inherited_data}),
            "tasks": recipe.tasks,
            "scored_on": {"data": list(datasets["evaluate"]), "split": recipe.evaluate.split},
            "contracts": file_digests(project.root / "data_contracts"),
            "code": installed_digest("contracts"),
        },
        "extract": {
            "vision": vision.model_dump(),
            "revisions": {
                n: r for n, r in revisions.items() if n in (vision.backbone, vision.detector)
            },
            "max_tokens": recipe.text.max_tokens if recipe.aligned else None,
            "uses": {stage: _uses(some) for stage, some in phases.items()},
            "datasets": datasets["pretrain"] | datasets["finetune"],
            "code": installed_digest("preprocessing", "features"),
        },
        "pretrain": training["pretrain"] | {"from": parent},
        "finetune": training["finetune"],
        "export": {
            "tasks": recipe.tasks,
            "precision": recipe.precision,
            "decoding": recipe.decoding.model_dump(),
            "code": installed_digest("export", "serving"),
        },
        "evaluate": {
            "datasets": datasets["evaluate"],
            "split": recipe.evaluate.split,
            "code": installed_digest("serving", "evaluation"),
        },
        "register": {
            "settings": settings,
            "recipe": recipe.model_dump(by_alias=True),
            "parent": parent and parent["version"],
            "datasets": datasets,
        },
    }


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each setting that differs between two plans: its dotted path, and both values."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new


def _resolve_phases(
    project: Project, model: str, stage: str, phases: Sequence[Phase], tasks: Sequence[str]
) -> list[dict[str, Any]]:
    resolved = []
    for phase in phases:
        mix = {name: draw for name, draw in phase.mix.items() if draw.weight and draw.task in tasks}
        if phase.steps and mix and (names := _named(project, model, stage, phase.data)):
            data = list(_digests(project, names))
            resolved.append(phase.model_copy(update={"data": data, "mix": mix}).model_dump())
    return resolved


def _named(project: Project, model: str, stage: str, data: list[str] | None) -> list[str]:
    """The datasets that the settings name, or else the project's only one."""
    if data is not None:
        return data
    names = dataset_names(project)
    if not names:
        raise UsageError("The project has no data yet. Add some with `vlops data add NAME FILE`.")
    if len(names) > 1:
        raise UsageError(
            f"The project has several datasets ({', '.join(names)}). Say which {model} should "
            f"{stage} on, and the other stage's data too if that is unset: "
            f"`vlops run --model {model} --set pretrain.data=NAME --set finetune.data=NAME`."
        )
    return names


def _digests(project: Project, refs: Sequence[str]) -> dict[str, str]:
    datasets = [open_dataset(project, ref) for ref in refs]
    return {dataset.ref: dataset.digest for dataset in datasets}


def _uses(phases: Sequence[dict[str, Any]]) -> list[dict[str, list[str]]]:
    return [
        {"data": phase["data"], "tasks": sorted({draw["task"] for draw in phase["mix"].values()})}
        for phase in phases
    ]


def _parent(project: Project, recipe: Recipe) -> tuple[dict[str, str] | None, list[str]]:
    """The version to start from, and the datasets that it and its ancestors have learned from."""
    if recipe.parent is None:
        return None, []
    from vlops.ledger.chain import Ledger  # Slow to import, and most models have no parent.
    from vlops.ledger.versions import ancestry, find_version

    if "@" not in recipe.parent:
        # Each run makes a newer version, so "the newest" would never be done.
        raise UsageError(f"`from` needs a version's number, as in {recipe.parent}@1.")
    ledger = Ledger.of(project)
    version = find_version(ledger, recipe.parent)
    theirs = Architecture(**version.provenance["finetune"]["plan"]["architecture"]).model_dump()
    for key, old, new in differences(theirs, recipe.architecture.model_dump()):
        if key not in MAY_DIFFER_FROM_PARENT:
            raise UsageError(
                f"{version.ref} has {key} {old}, so it cannot start a model with {new}."
            )
    data = [ref for ancestor in ancestry(ledger, version) for ref in ancestor.trained_on]
    return {"version": version.ref, "checkpoint": version.checkpoint_key}, data
