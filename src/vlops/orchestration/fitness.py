"""Whether a recipe's tasks, objectives and architecture fit one another."""

from collections.abc import Iterator, Sequence

from vlops.core.errors import UsageError, unknown
from vlops.core.recipes import Draw, Recipe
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
ANSWERS = ("answering", "classifying", "choosing")
# By what it takes to have them, the objectives of each kind of model. Encoders have all others.
DECODERS = {
    "a codebook": ("reconstruction", "drawing"),
    "a writer": ("writing", "writing_answers", "concepts"),
    "queries and fusion_layers": (*ANSWERS, "grounding", "referring", "segmenting"),
    "queries and no fusion_layers": (*ANSWERS, "detecting", "classifying_text"),
}
ENCODERS_TOO = (*ANSWERS, "referring")
# These are taken on the records of another objective's tasks.
SHARES_LABELS = {"writing_answers": "writing", "reconstruction": "drawing"}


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
    _check_order(recipe, pretraining, tuning)
    for draw in (*pretraining, *tuning):
        for objective in draw.objectives:
            if need := next(_needs(recipe, draw, objective), None):
                raise UsageError(f"The {objective} objective, drawn on {draw.task}, needs {need}.")


def _check_order(recipe: Recipe, pretraining: Sequence[Draw], tuning: Sequence[Draw]) -> None:
    """Without these, a model would train to the end on noise."""
    taken = {name for draw in (*pretraining, *tuning) for name in draw.objectives}
    if recipe.draws and not (recipe.parent or "reconstruction" in taken):
        raise UsageError("The codebook has to be learned. Give `pretrain` some steps.")
    if recipe.writer and recipe.writer.concepts and not (recipe.parent or "concepts" in taken):
        raise UsageError(
            "writer.concepts needs pretraining: set pretrain.mix.concepts.weight to 1."
        )
    for phase in (*recipe.pretrain, *recipe.finetune):
        if recipe.vision.frozen and (phase.augment.flip or phase.augment.crop):
            raise UsageError(
                "Stored features cannot be flipped or cropped. Set vision.frozen: false."
            )


def _kind(recipe: Recipe) -> str | None:
    if recipe.draws or recipe.writer:
        return "a codebook" if recipe.draws else "a writer"
    if recipe.queries:
        return f"queries and {'' if recipe.fusion_layers else 'no '}fusion_layers"
    return None


def _needs(recipe: Recipe, draw: Draw, objective: str) -> Iterator[str]:
    head = SHARES_LABELS.get(objective, objective)
    owners = [name for name, task in TASKS.items() if task.head == head]
    kinds, kind = [key for key, names in DECODERS.items() if objective in names], _kind(recipe)
    if kinds and kind not in kinds and (kind or objective not in ENCODERS_TOO):
        yield f"a model with {kinds[0]}"
    if kind and not kinds:
        yield "a model with no decoder or codebook"
    if objective not in NEED_NO_FUSION and owners and draw.task not in owners:
        yield f"the labels of {owners[0]}"
    if kind:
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
