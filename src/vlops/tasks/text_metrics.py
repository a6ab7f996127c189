"""How close written texts are to human ones, as COCO's caption evaluation measures it.

Each candidate comes with one or more references. An empty candidate, or an empty set, scores 0.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

ORDERS = (1, 2, 3, 4)
ROUGE_BETA = 1.2
CIDER_SIGMA = 6

# Named by what it is not, since \w lacks the vowel signs of scripts such as Devanagari.
LETTER = r"[^\s!-/:-@\[-`{-~¡«»¿،؟।\u2010-\u2027\u3001-\u3011\uff01\uff0c\uff1f]"
_ENDING = rf"(?:n't|'(?:s|re|ve|ll|d|m))(?!{LETTER})"
_STEM = rf"(?:(?!{_ENDING}){LETTER})+"
_WORD = re.compile(rf"{_ENDING}|{_STEM}(?:(?:[-/.]|(?<=\d)[,:](?=\d)){_STEM})*|[#$%&*+=@]")
# Thai, kana and Han have no spaces, so each of their characters counts as a word.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")

Grams = Counter[tuple[str, ...]]


def words(text: str) -> list[str]:
    """Lower-cased Penn Treebank tokens, less punctuation: "Isn't it?" gives is, n't, it."""
    text = unicodedata.normalize("NFC", text).lower().replace("\u2019", "'")
    return _WORD.findall(_UNSPACED.sub(r" \g<0> ", re.sub(r"\bcannot\b", "can not", text)))


def bleu(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """BLEU-4 of the whole set, from 0 to 1. It is no mean of the examples' scores."""
    matched, written = [0] * len(ORDERS), [0] * len(ORDERS)
    expected = 0
    for said, humans in _tokenised(candidates, references):
        expected += min((abs(len(human) - len(said)), len(human)) for human in humans)[1]
        for index, n in enumerate(ORDERS):
            grams = _grams(said, n)
            allowed: Grams = Counter()
            for human in humans:
                allowed |= _grams(human, n)
            matched[index] += (grams & allowed).total()
            written[index] += grams.total()
    if not all(matched):
        return 0.0
    precision = (math.prod(matched) / math.prod(written)) ** (1 / len(ORDERS))
    return precision * min(1.0, math.exp(1 - expected / written[0]))


def rouge_l(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each example's ROUGE-L, from 0 to 1. Precision and recall each take their best reference."""
    scores = []
    for said, humans in _tokenised(candidates, references):
        shared = [(_longest_common(said, human), len(human)) for human in humans]
        precision = max(common for common, _ in shared) / max(1, len(said))
        recall = max(common / max(1, length) for common, length in shared)
        weight = ROUGE_BETA**2
        scores.append(recall and (1 + weight) * precision * recall / (recall + weight * precision))
    return scores


def cider_d(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each example's CIDEr-D, from 0 to 10; papers give 100 times the mean.

    A phrase weighs more the fewer of these examples have it among their references. So a score
    depends on the whole set, and a set of one scores 0.
    """
    examples = _tokenised(candidates, references)
    seen_in = Counter(
        gram
        for _, humans in examples
        for gram in {gram for human in humans for n in ORDERS for gram in _grams(human, n)}
    )

    def weighted(tokens: list[str], n: int) -> dict[tuple[str, ...], float]:
        return {
            gram: count * math.log(len(examples) / max(1, seen_in[gram]))
            for gram, count in _grams(tokens, n).items()
        }

    def similarity(said: list[str], human: list[str], n: int) -> float:
        ours, theirs = weighted(said, n), weighted(human, n)
        overlap = sum(min(ours.get(gram, 0.0), weight) * weight for gram, weight in theirs.items())
        if not overlap:
            return 0.0
        penalty = math.exp(-((len(said) - len(human)) ** 2) / (2 * CIDER_SIGMA**2))
        return penalty * overlap / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))

    scores = []
    for said, humans in examples:
        similarities = [similarity(said, human, n) for human in humans for n in ORDERS]
        scores.append(10 * sum(similarities) / len(similarities))
    return scores


def _tokenised(
    candidates: Sequence[str], references: Sequence[Sequence[str]]
) -> list[tuple[list[str], list[list[str]]]]:
    return [
        (words(candidate), [words(human) for human in humans] or [[]])
        for candidate, humans in zip(candidates, references, strict=True)
    ]


def _grams(tokens: list[str], n: int) -> Grams:
    return Counter(tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1))


def _longest_common(first: list[str], second: list[str]) -> int:
    """The length of the longest subsequence of both."""
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for index, other in enumerate(second):
            row.append(above[index] + 1 if word == other else max(row[-1], above[index + 1]))
    return row[-1]
