"""Recipes: what a model is made of and how it is trained.

A model in params.yaml is a recipe from models/, at one of its sizes, with the model's own
settings laid over it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from vlops.core.errors import UsageError, unknown
from vlops.core.project import Project
from vlops.core.settings import OneOrMany, Settings, check_name, read_yaml

ObjectiveName = Literal["contrastive", "matching", "masked_language", "answering"]


class Vision(Settings):
    # A timm or transformers model: its name on the Hugging Face Hub, or its folder.
    backbone: str
    # If false, `backbone` names a timm architecture, which starts from random weights.
    pretrained: bool = True
    # A frozen backbone runs once per image, and training reads its stored features.
    frozen: bool = True
    image_size: PositiveInt = 224
    # Average the backbone's map down to this many cells a side.
    grid: PositiveInt | None = None

    @model_validator(mode="after")
    def _random_weights_are_trained(self) -> Self:
        if self.frozen and not self.pretrained:
            raise ValueError("a backbone that is not pretrained cannot be frozen")
        return self


class Text(Settings):
    # A BERT model, by name or folder. With none, words and weights are learned from the data.
    backbone: str | None = None
    layers: PositiveInt
    # This many of the lowest layers, and the word embeddings with them, are not trained.
    frozen_layers: NonNegativeInt = 0
    max_tokens: int = Field(48, ge=4)


class Architecture(Settings):
    wiring: Literal["towers"]
    vision: Vision
    text: Text
    # A text backbone brings its own width and number of heads.
    width: PositiveInt = 128
    heads: PositiveInt = 4
    image_layers: NonNegativeInt = 0
    fusion_layers: PositiveInt
    embedding_width: PositiveInt = 256
    # If set, each word is also compared with the cells of the image, in a space this wide.
    word_width: PositiveInt | None = None
    dropout: float = Field(0.1, ge=0, lt=1)
    feature_dropout: float = Field(0, ge=0, lt=1)
    max_labels: PositiveInt = 3129

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class Draw(Settings):
    """One kind of training step: a batch of one task's records, and the losses taken on it."""

    task: str
    objectives: dict[ObjectiveName, PositiveFloat] = Field(min_length=1)
    weight: NonNegativeFloat = 1


class Phase(Settings):
    # Datasets, as NAME for the newest version or NAME@N. By default, the project's only one.
    data: OneOrMany | None = None
    mix: dict[str, Draw]
    # A phase ends after `steps`, or sooner if it has by then seen its data `max_epochs` times.
    steps: NonNegativeInt
    max_epochs: PositiveFloat = 100
    batch_size: int = Field(ge=2)
    # Compute this many rows at a time, to save memory. The batch's loss stays the same.
    micro_batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat
    # The share of the learning rate that pretrained weights get.
    pretrained_rate: PositiveFloat = 1
    warmup: float = Field(0.05, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.02
    max_gradient_norm: PositiveFloat = 1


class Evaluation(Settings):
    # By default, the data of the last phase.
    data: OneOrMany | None = None
    split: Literal["val", "test"] = "test"


class Recipe(Architecture):
    description: str = ""
    # Tasks that the data has no labels for are left out.
    tasks: list[str] = Field(min_length=1)
    parent: str | None = Field(None, alias="from")
    seed: NonNegativeInt = 0
    # By name, the Hub commit of a backbone. By default, the one that this machine first fetched.
    revisions: dict[str, str] = {}
    pretrain: list[Phase]
    finetune: list[Phase]
    # Of the bundle's image graph. int8 is for serving on CPUs.
    precision: Literal["float32", "int8"] = "float32"
    evaluate: Evaluation = Evaluation()

    @field_validator("pretrain", "finetune", mode="before")
    @classmethod
    def _spread_over_phases(cls, stage: Any) -> Any:
        """A stage is one phase, unless it lists `phases`, which each override its settings."""
        if not isinstance(stage, Mapping):
            return stage
        shared = {key: value for key, value in stage.items() if key != "phases"}
        phases = stage.get("phases", [{}])
        return [merged(shared, phase) for phase in phases] if isinstance(phases, list) else phases

    @property
    def architecture(self) -> Architecture:
        return Architecture(**{name: getattr(self, name) for name in Architecture.model_fields})


def merged(base: Any, override: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(override, Mapping)):
        return override
    return {**base, **{key: merged(base.get(key), value) for key, value in override.items()}}


def recipe_files(project: Project) -> dict[str, Path]:
    return {path.stem: path for path in sorted((project.root / "models").glob("*.yaml"))}


def read_models(project: Project) -> dict[str, Any]:
    """Each model's own settings, from params.yaml."""
    models = read_yaml(project.root / "params.yaml").get("models")
    if not isinstance(models, dict) or not models:
        raise UsageError("params.yaml must list at least one model under `models:`.")
    return {check_name("model", str(name)): settings for name, settings in models.items()}


def resolve_recipe(project: Project, model: str, settings: Any) -> Recipe:
    source = f"Model {model} in params.yaml"
    if not isinstance(settings, Mapping) or "recipe" not in settings:
        raise UsageError(f"{source} needs a `recipe`: {', '.join(recipe_files(project))}.")
    own = dict(settings)
    values = read_recipe(project, str(own.pop("recipe")), str(own.pop("size", "small")))
    return Recipe.parse(merged(values, own), source)


def read_recipe(project: Project, name: str, size: str, children: tuple[str, ...] = ()) -> Any:
    """A recipe's settings at one size, over those of the recipe that it extends."""
    files = recipe_files(project)
    if name not in files:
        raise unknown("recipe", name, files)
    if name in children:
        raise UsageError(f"The recipe {files[name]} extends itself.")
    values = read_yaml(files[name])
    sizes = values.pop("sizes", {})
    if base := values.pop("extends", None):
        values = merged(read_recipe(project, base, size, (*children, name)), values)
    elif size not in sizes:
        raise unknown("size", size, sizes)
    return merged(values, sizes.get(size) or {})
