"""Whether a recipe's tasks, objectives and architecture fit one another."""

from collections.abc import Iterator, Sequence

from vlops.core.errors import UsageError, unknown
from vlops.core.recipes import Draw, Recipe
from vlops.modeling.heads import ENCODER, HEADS, OBJECTIVES, kind_of, missing_foundation
from vlops.tasks import TASKS

NEED_NO_FUSION = ("contrastive", "matching", "tower_language")
# These read the image's states after fusion, or hide some of them.
NEED_IMAGE_STATES = (
    "word_region",
    "region_features",
    "region_classes",
    "region_distributions",
    "tower_classes",
    "referring",
)
# An encoder's other objectives take each row to be a text that is true of its image.
NOT_TRUE_TEXTS = (
    "choice",
    "pairs",
    "text",
    "detection",
    "open_detection",
    "captioning",
    "concepts",
)


def check_names(recipe: Recipe) -> None:
    draws = [draw for phase in (*recipe.pretrain, *recipe.finetune) for draw in phase.mix.values()]
    for task in (*recipe.tasks, *(draw.task for draw in draws)):
        if task not in TASKS:
            raise unknown("task", task, TASKS)


def check_fitness(
    recipe: Recipe, pretraining: Sequence[Draw], tuning: Sequence[Draw], own_tasks: bool
) -> None:
    """The draws are those that will be taken.

    A recipe's tasks are on offer, and one is enough. A model that lists `own_tasks` wants them all.
    """
    last = tuning or pretraining
    untaught = [
        name
        for name in recipe.tasks
        if not any(TASKS[name].is_taught_by(draw.task, draw.objectives) for draw in last)
    ]
    # An earlier version, or a CLIP or SigLIP checkpoint, can be served with no training.
    needs_training = last or not (recipe.parent or recipe.aligned)
    if needs_training and untaught and (own_tasks or untaught == recipe.tasks):
        raise UsageError(
            f"No draw trains {' or '.join(untaught)}. Choose a recipe that has the task and give "
            "`finetune` some steps, or take it out of `tasks`."
        )
    if recipe.precision == "int8" and recipe.vision.detector:
        raise UsageError("In int8 a detector finds other regions. Set `precision: float32`.")
    cued = recipe.queries and recipe.queries.task_embeddings
    if recipe.precision == "int8" and (recipe.draws or cued):
        raise UsageError("int8 is not for codebooks or task embeddings. Set `precision: float32`.")
    for phase in (*recipe.pretrain, *recipe.finetune):
        if recipe.vision.frozen and (phase.augment.flip or phase.augment.crop):
            raise UsageError(
                "Stored features cannot be flipped or cropped. Set vision.frozen: false."
            )
    heads = {OBJECTIVES[name][0] for draw in (*pretraining, *tuning) for name in draw.objectives}
    if not recipe.parent and (fault := missing_foundation(recipe, heads)):
        raise UsageError(fault)
    for draw in (*pretraining, *tuning):
        for objective in draw.objectives:
            if need := next(_needs(recipe, draw, objective), None):
                raise UsageError(f"The {objective} objective, drawn on {draw.task}, needs {need}.")


def _needs(recipe: Recipe, draw: Draw, objective: str) -> Iterator[str]:
    (head, _), kind = OBJECTIVES[objective], kind_of(recipe)
    # A codebook learns from the pictures that are to be drawn.
    served = "drawing" if head == "reconstruction" else head
    owners = [name for name, task in TASKS.items() if task.head == served]
    if head not in HEADS[kind]:
        yield f"a model with {next(other for other in HEADS if head in HEADS[other])}"
    if head not in NEED_NO_FUSION and owners and draw.task not in owners:
        yield f"the labels of {owners[0]}"
    if kind != ENCODER:
        return
    if draw.task in NOT_TRUE_TEXTS and draw.task not in owners:
        yield "texts that are true of their images"
    if recipe.aligned and objective not in ("contrastive", "matching"):
        yield "more than the embeddings of a CLIP or SigLIP checkpoint"
    if not recipe.fusion_layers and objective not in NEED_NO_FUSION:
        yield "fusion_layers"
    if (
        not recipe.fusion_layers
        and objective == "matching"
        and "contrastive" not in draw.objectives
    ):
        yield "fusion_layers, or the contrastive objective beside it"
    if recipe.wiring == "towers" and objective in NEED_IMAGE_STATES:
        yield "the joint or co-attention wiring"
    if objective == "tag_matching" and not recipe.tags:
        yield "`tags: true`"
