"""Classifying a statement: about one image (SNLI-VE), about two (NLVR2), or alone (GLUE)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from vlops.core.preprocessing import Wording
from vlops.core.records import Record
from vlops.tasks.answers import Labelled, all_right, ranked, with_context
from vlops.tasks.base import NOTHING, Model, Query, Result, Score, label_key


class _Statements(Labelled):
    def request(self, record: Record) -> list[str]:
        text = record.text or record.question
        return [with_context(record, text)] if text and record.label else []

    def credits(self, record: Record) -> dict[str, float]:
        return {str(record.label): 1}

    def judge(self, record: Record, result: Result) -> float:
        return float(label_key(result["answers"][0]["answer"]) == label_key(str(record.label)))


class Entailment(_Statements):
    name = "entailment"
    head = "classifying"
    takes = "one image and one or more statements"
    example = ("The circle is red.",)


class ImagePairs(_Statements):
    name = "pairs"
    head = "comparing"
    takes = "two images, left then right, and one or more statements"
    example = ("Both pictures have a circle.",)
    images_each = 2

    def derive(self, judged: Sequence[tuple[Record, Score]]) -> Iterator[Score]:
        by_statement = defaultdict(list)
        for record, score in judged:
            by_statement[self.request(record)[0]].append(score)
        return (all_right("consistency", scores) for scores in by_statement.values())


class TextAlone(_Statements):
    name = "text"
    head = "classifying_text"
    takes = "no image, and a sentence, or its context (such as a premise) and then the sentence"
    example = ("Is there a circle?", "a red circle")
    images_each = 0

    def request(self, record: Record) -> list[str]:
        text = record.text or record.question
        return list(filter(None, [record.context, text])) if text and record.label else []

    def wordings(self, texts: Sequence[str]) -> list[Wording]:
        return [(texts[0], texts[1]) if len(texts) == 2 else texts[0]]

    def accepts(self, images: int, texts: int) -> bool:
        return not images and texts in (1, 2)

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        rows = model.fuse(self.head, [(NOTHING, query.texts[0]) for query in queries])
        return [{"answers": [ranked(row, model.labels[self.name])]} for row in rows]
