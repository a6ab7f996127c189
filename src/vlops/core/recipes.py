"""Recipes: an architecture, and how it is trained.

A model in params.yaml is a recipe from models/, at one of its sizes, with the model's own
settings laid over it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from vlops.core.architecture import Architecture
from vlops.core.errors import UsageError, unknown
from vlops.core.project import Project
from vlops.core.script import Decoding
from vlops.core.settings import OneOrMany, Settings, check_name, read_yaml

ObjectiveName = Literal[
    "contrastive",
    "matching",
    "random_matching",
    "word_region",
    "tag_matching",
    "masked_language",
    "tower_language",
    "region_features",
    "region_classes",
    "region_distributions",
    "tower_classes",
    "answering",
    "classifying",
    "comparing",
    "choosing",
    "referring",
    "grounding",
    "segmenting",
    "detecting",
    "classifying_text",
    "writing",
    "writing_answers",
    "concepts",
    "reconstruction",
    "drawing",
]


class Masking(Settings):
    """What is hidden together."""

    text: Literal["token", "word", "span"] = "token"
    image: Literal["region", "block", "code"] = "region"


class Augmentation(Settings):
    """How records with boxes are varied. Boxes, masks and words stay true."""

    # Up to this many sentences about one photo are grounded as one text.
    join: PositiveInt = 1
    flip: bool = False
    crop: bool = False


class Adversary(Settings):
    """VILLA's step: also learn from the inputs as they are pushed to raise the loss."""

    target: Literal["text", "image", "both"] = "text"
    passes: int = Field(3, ge=2)
    step_size: PositiveFloat = 1e-3
    kl_weight: NonNegativeFloat = 1.5
    norm: Literal["l2", "max"] = "l2"
    # If set, no example is pushed further than this.
    radius: PositiveFloat | None = None


class Momentum(Settings):
    """ALBEF's step: a moving average of the model gives soft targets and more negatives."""

    decay: float = Field(0.995, ge=0, le=1)
    queue: PositiveInt = 65536
    # The teacher's share of the targets, which it reaches after one epoch.
    distillation: float = Field(0.4, ge=0, le=1)


class Draw(Settings):
    """One kind of training step: a batch of one task's records, and the losses taken on it."""

    task: str
    objectives: dict[ObjectiveName, NonNegativeFloat]
    weight: NonNegativeFloat = 1

    @field_validator("objectives")
    @classmethod
    def _leave_out_zeros(cls, weights: dict[str, float]) -> dict[str, float]:
        if not any(weights.values()):
            raise ValueError("a draw needs an objective. To leave it out, set its weight to 0")
        return {name: weight for name, weight in weights.items() if weight}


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
    masking: Masking = Masking()
    augment: Augmentation = Augmentation()
    adversary: Adversary | None = None
    momentum: Momentum | None = None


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
    decoding: Decoding = Decoding()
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
