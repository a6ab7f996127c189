"""Objectives: each is a loss on a head. A head that is served has a prediction rule too."""

from typing import Any

from vlops.core.architecture import Architecture
from vlops.modeling.heads import HEADS, kind_of
from vlops.modeling.objectives.alignment import Contrastive, Matching, TagMatching, WordRegion
from vlops.modeling.objectives.answers import Choosing, Comparing, Labelling, Referring
from vlops.modeling.objectives.drawing import DrawingInOrder, Reconstruction, Refining
from vlops.modeling.objectives.finding import Detecting, Grounding, Pointing
from vlops.modeling.objectives.masked import MaskedLanguage, RegionClasses, RegionFeatures
from vlops.modeling.objectives.segmenting import Segmenting
from vlops.modeling.objectives.writing import ConceptFinding, NextToken


def head_classes(architecture: Architecture) -> dict[str, Any]:
    """The heads that such a model can have."""
    classes = {
        "contrastive": Contrastive,
        "matching": Matching,
        "word_region": WordRegion,
        "tag_matching": TagMatching,
        "region_features": RegionFeatures,
        **dict.fromkeys(("masked_language", "tower_language"), MaskedLanguage),
        **dict.fromkeys(("region_classes", "tower_classes"), RegionClasses),
        **dict.fromkeys(("answering", "classifying", "classifying_text"), Labelling),
        "choosing": Choosing,
        "comparing": Comparing,
        "referring": Pointing if architecture.queries else Referring,
        "grounding": Grounding,
        "segmenting": Segmenting,
        "detecting": Detecting,
        "writing": NextToken,
        "concepts": ConceptFinding,
        "reconstruction": Reconstruction,
        "drawing": DrawingInOrder if architecture.writer else Refining,
    }
    return {name: classes[name] for name in HEADS[kind_of(architecture)]}
