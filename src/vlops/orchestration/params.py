"""Changing params.yaml from the command line, keeping its comments."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from ruamel.yaml import YAML

from vlops.core.errors import UsageError, unknown
from vlops.core.files import atomic
from vlops.core.project import Project
from vlops.core.recipes import merged, read_models
from vlops.core.settings import check_name, listed, parse_yaml


def parse_changes(assignments: Sequence[str]) -> dict[str, Any]:
    """`finetune.steps=10` and the like, as nested settings."""
    changes: dict[str, Any] = {}
    for assignment in listed(assignments):
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise UsageError(
                f"--set takes KEY=VALUE, such as finetune.steps=500, not {assignment!r}."
            )
        value = parse_yaml(text, f"The value of {key}")
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        changes = merged(changes, value)
    return changes


def chosen_models(project: Project, model: str | None, changes: dict[str, Any]) -> dict[str, Any]:
    """The settings of one model or all, once changed. Setting `recipe` makes a new model."""
    models = read_models(project)
    if model is None:
        if changes and len(models) > 1:
            raise UsageError(f"Say which model --set is for: --model {' or '.join(models)}.")
        return {name: merged(settings, changes) for name, settings in models.items()}
    if model not in models and "recipe" not in changes:
        raise UsageError(f"{unknown('model', model, models)} To add it, give --set recipe=NAME.")
    return {check_name("model", model): merged(models.get(model, {}), changes)}


def save_changes(project: Project, model: str, changes: dict[str, Any]) -> None:
    path, yaml = project.root / "params.yaml", YAML()
    document = yaml.load(path)
    _update(document["models"], {model: changes})
    with atomic(path) as draft:
        yaml.dump(document, draft)


def _update(settings: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            # Copied, since a YAML anchor may share it with another model.
            settings[key] = deepcopy(settings[key])
            _update(settings[key], value)
        else:
            settings[key] = value
