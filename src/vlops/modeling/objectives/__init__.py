"""Objectives: each is a loss on a head. A head that is served has a prediction rule too."""

from typing import Any, get_args

from vlops.core.architecture import Architecture
from vlops.core.recipes import ObjectiveName
from vlops.modeling.objectives.alignment import Contrastive, Matching, TagMatching, WordRegion
from vlops.modeling.objectives.answers import Choosing, Comparing, Labelling, Referring
from vlops.modeling.objectives.drawing import DrawingInOrder, Reconstruction, Refining
from vlops.modeling.objectives.finding import Detecting, Grounding, Pointing
from vlops.modeling.objectives.masked import MaskedLanguage, RegionClasses, RegionFeatures
from vlops.modeling.objectives.segmenting import Segmenting
from vlops.modeling.objectives.writing import ConceptFinding, NextToken

# By objective, its head and the method that gives its loss. Most are the `loss` of their namesake.
VARIANTS = {
    "random_matching": ("matching", "random_loss"),
    "tower_language": ("tower_language", "tower_loss"),
    "region_distributions": ("region_classes", "distribution_loss"),
    "tower_classes": ("tower_classes", "tower_loss"),
    "writing_answers": ("writing", "answer_loss"),
}
OBJECTIVES = {name: VARIANTS.get(name, (name, "loss")) for name in get_args(ObjectiveName)}


def head_classes(architecture: Architecture) -> dict[str, Any]:
    """The heads that such a model can have."""
    if architecture.draws:
        drawing = DrawingInOrder if architecture.writer else Refining
        return {"reconstruction": Reconstruction, "drawing": drawing}
    if architecture.writer:
        return {"writing": NextToken, "concepts": ConceptFinding}
    answers = {"answering": Labelling, "classifying": Labelling, "choosing": Choosing}
    if architecture.queries and architecture.fusion_layers:
        return answers | {"grounding": Grounding, "referring": Pointing, "segmenting": Segmenting}
    if architecture.queries:
        return answers | {"detecting": Detecting, "classifying_text": Labelling}
    return {
        "contrastive": Contrastive,
        "matching": Matching,
        "masked_language": MaskedLanguage,
        "tower_language": MaskedLanguage,
        "word_region": WordRegion,
        "tag_matching": TagMatching,
        "region_features": RegionFeatures,
        "region_classes": RegionClasses,
        "tower_classes": RegionClasses,
        **answers,
        "comparing": Comparing,
        "referring": Referring,
    }
