"""BERTScore: each token of one text is matched to the token of another that is most like it."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from vlops.core.progress import batched_with_progress
from vlops.evaluation.explanations.encoder import TextEncoder

EXAMPLES_AT_ONCE = 256


def bertscore(
    encoder: TextEncoder, candidates: Sequence[str], references: Sequence[Sequence[str]]
) -> list[float]:
    """Each candidate's F1 with its best reference. Tokens weigh the same; nothing is rescaled."""
    examples, scores = list(zip(candidates, references, strict=True)), []
    for some in batched_with_progress("BERTScore", examples, EXAMPLES_AT_ONCE):
        texts = [text for said, humans in some for text in (said, *humans)]
        states = dict(zip(texts, encoder.states(texts), strict=True))
        scores += [max(_f1(states[said], states[h]) for h in humans) for said, humans in some]
    return scores


def _f1(said: Tensor, human: Tensor) -> float:
    cosines = F.normalize(said) @ F.normalize(human).T
    # A word may match [CLS] or [SEP], but they themselves are not scored.
    if min(cosines.shape) <= 2:
        return 0.0
    precision, recall = cosines[1:-1].amax(dim=1).mean(), cosines[:, 1:-1].amax(dim=0).mean()
    return float(2 * precision * recall / (precision + recall))
