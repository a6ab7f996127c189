"""An answer and its reason as one sequence, as in VQA-X, ACT-X, e-SNLI-VE and VCR."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from vlops.core.records import Record
from vlops.core.script import ANSWER, ANSWER_LEAD, BECAUSE, Cue, Writing
from vlops.tasks.answers import Reply, part, whole, with_context
from vlops.tasks.base import Result, Score, label_key
from vlops.tasks.text_metrics import bleu, cider_d, rouge_l, words
from vlops.tasks.vqa import CROWD, normalize_answer
from vlops.tasks.writing import Written


class Explanation(Written):
    name = "explanation"
    takes = "one image and its questions or statements. With none, it says what is being done"
    example = ("Where is the red one?",)
    headline_metrics = ("accuracy", "cider_d")
    cue = Cue(ANSWER, ANSWER_LEAD)
    key = "answers"

    def has_labels(self, record: Record) -> bool:
        return bool(self.references(record) and self._answers(record))

    def is_open(self, record: Record) -> bool:
        """Whether it is one of VCR's rationales, whose context is the answer."""
        chosen = record.right_choice is not None and not record.explanations
        return bool(chosen and record.context and "rationale" in record.tags)

    def request(self, record: Record) -> list[str]:
        if not (text := record.question or record.text):
            return []
        return [text if self.is_open(record) else with_context(record, text)]

    def references(self, record: Record) -> list[str]:
        if self.is_open(record):
            return [record.choices[record.right_choice or 0]]
        return list(record.explanations)

    def answer_of(self, record: Record) -> str:
        return Counter(self._answers(record)).most_common(1)[0][0]

    def is_right(self, record: Record, result: Result) -> bool:
        return self._key(record, self.answer_of(record)) == self._key(record, _answer(result))

    def varied(self, record: Record, labels: Sequence[str], random: np.random.Generator) -> Record:
        return replace(record, explanations=tuple(random.permutation(record.explanations).tolist()))

    def written(self, record: Record) -> str:
        # The first "because" ends the answer, and with a capital it is another token.
        answer = re.sub(rf"\b{BECAUSE}", BECAUSE.title(), self.answer_of(record))
        return f"{answer} {BECAUSE} {self.references(record)[0]}"

    def texts(self, records: Iterable[Record]) -> list[str]:
        chosen = self.select(records)
        return [*super().texts(chosen), *(text for r in chosen for text in r.explanations[1:])]

    def merge(self, records: Sequence[Record]) -> list[Record]:
        """Each record has its own answer and references."""
        return list(records)

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1

    def said(self, result: Result) -> str:
        return result[self.key][0]["explanation"]

    def describe(self, writing: Writing) -> Result:
        # The image's first token sums it up, and has no place.
        cells = writing.attention[: max(1, len(writing.attention) - 1), 1:].mean(axis=0) + 1e-12
        shares = (cells / cells.sum()).astype(float).reshape(math.isqrt(len(cells)), -1)
        return {
            "answer": writing.text,
            "explanation": writing.explanation,
            "confidence": float(np.exp(writing.log_chances.sum())),
            "attention": shares.round(5).tolist(),
        }

    def judge_all(self, replies: Sequence[Reply]) -> Iterator[Score]:
        for record, *results in replies:
            given = {self._key(record, answer) for answer in self._answers(record)}
            yield part(
                "accuracy", record, *(self._key(record, _answer(r)) in given for r in results)
            )
        yield from super().judge_all(replies)
        records, *sides = zip(*replies, strict=True)
        (kept, own), (_, blind) = (self._filtered(records, some) for some in sides)
        yield from (whole(f"filtered_{name}", own[name], blind[name], kept) for name in own)

    def _filtered(
        self, records: Sequence[Record], results: Sequence[Result]
    ) -> tuple[int, dict[str, float]]:
        """How many have the commonest answer, and the scores of their explanations."""
        kept = [pair for pair in zip(records, results, strict=True) if self.is_right(*pair)]
        texts = [self.said(result) for _, result in kept], [self.references(r) for r, _ in kept]
        means = {metric.__name__: fmean(metric(*texts) or [0]) for metric in (cider_d, rouge_l)}
        return len(kept), means | {"bleu_4": bleu(*texts)}

    def _answers(self, record: Record) -> Sequence[str]:
        if self.is_open(record):
            return [str(record.context)]
        if record.answers or record.right_choice is None:
            return record.answers or ([record.label] if record.label else [])
        return [record.choices[record.right_choice]]

    def _key(self, record: Record, answer: str) -> str:
        if self.is_open(record):
            return " ".join(words(answer))
        return normalize_answer(answer) if len(record.answers) >= CROWD else label_key(answer)


def _answer(result: Result) -> str:
    return result["answers"][0]["answer"]
