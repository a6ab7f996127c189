"""The names of the heads that each model can have. Planning reads them, so no torch is loaded."""

from collections.abc import Container
from typing import get_args

from vlops.core.architecture import Architecture
from vlops.core.recipes import ObjectiveName

# By objective, its head and the method that gives its loss. Most are the `loss` of their namesake.
VARIANTS = {
    "random_matching": ("matching", "random_loss"),
    "tower_language": ("tower_language", "tower_loss"),
    "region_distributions": ("region_classes", "distribution_loss"),
    "tower_classes": ("tower_classes", "tower_loss"),
    "writing_answers": ("writing", "answer_loss"),
}
OBJECTIVES = {name: VARIANTS.get(name, (name, "loss")) for name in get_args(ObjectiveName)}

ANSWERS = ("answering", "classifying", "choosing")
ENCODER = "no decoder or codebook"
# By kind of model, named for what it has.
HEADS = {
    "a codebook": ("reconstruction", "drawing"),
    "a writer": ("writing", "concepts"),
    "queries and fusion_layers": (*ANSWERS, "grounding", "referring", "segmenting"),
    "queries and no fusion_layers": (*ANSWERS, "detecting", "classifying_text"),
    ENCODER: (
        *("contrastive", "matching", "masked_language", "tower_language", "word_region"),
        *("tag_matching", "region_features", "region_classes", "tower_classes"),
        *(*ANSWERS, "comparing", "referring"),
    ),
}


def kind_of(architecture: Architecture) -> str:
    if architecture.draws or architecture.writer:
        return "a codebook" if architecture.draws else "a writer"
    if architecture.queries:
        return f"queries and {'' if architecture.fusion_layers else 'no '}fusion_layers"
    return ENCODER


def missing_foundation(architecture: Architecture, heads: Container[str]) -> str | None:
    """Why a model with only these heads would train to the end on noise, if it would."""
    if "drawing" in heads and "reconstruction" not in heads:
        return (
            "The codebook has to be learned. Give `pretrain` some steps, on data that has captions."
        )
    reads_concepts = architecture.writer and architecture.writer.concepts
    if reads_concepts and "writing" in heads and "concepts" not in heads:
        return (
            "writer.concepts needs pretraining: set pretrain.mix.concepts.weight to 1, on data "
            "that has captions or labelled regions."
        )
    return None
