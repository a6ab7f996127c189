"""Concept detection: the words that an image's captions and labels would use."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from vlops.core.records import Record
from vlops.tasks.answers import Answered
from vlops.tasks.base import Model, Query, Result
from vlops.tasks.text_metrics import words

SHOWN = 20
# They would be among the likeliest for any image, as would words of one or two letters.
FILLERS = frozenset(
    """the and are his her its their with while from into onto for has have that this there some
    other another each who they""".split()
)


class Concepts(Answered):
    """An image's embedding is its logit for each concept."""

    name = "concepts"
    head = "concepts"
    labelled = True
    takes = "one image"
    example = ()
    headline_metrics = ("precision",)

    def has_labels(self, record: Record) -> bool:
        return bool(self.credits(record))

    def request(self, record: Record) -> list[str]:
        return []

    def credits(self, record: Record) -> dict[str, float]:
        said = [w for w in words(record.caption or "") if len(w) > 2 and w not in FILLERS]
        named = [name for region in record.regions for name in (region.label, *region.attributes)]
        return {name.lower(): 1 for name in (*said, *named) if name}

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1 and not texts

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        names, results = model.labels[self.name], []
        for query in queries:
            logits = query.images[0].embedding
            chances = np.exp(-np.logaddexp(0, -logits)).tolist()
            best = np.argsort(-logits, kind="stable")[:SHOWN]
            found = [{"answer": names[column], "confidence": chances[column]} for column in best]
            results.append({"concepts": found})
        return results

    def judge(self, record: Record, result: Result) -> float:
        """Of as many of the likeliest as the record has."""
        wanted = self.credits(record)
        return fmean(concept["answer"] in wanted for concept in result["concepts"][: len(wanted)])
