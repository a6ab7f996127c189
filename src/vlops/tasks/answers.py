"""Tasks in which each record has an answer of its own."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from vlops.core.records import Record
from vlops.tasks.base import (
    Advance,
    Encoded,
    EncodeImages,
    Model,
    Query,
    Result,
    Score,
    Task,
    group_by_image,
    ignore,
    subject,
)

IMAGES_AT_ONCE = 256
REQUESTS_AT_ONCE = 256
CANDIDATES = 5

# A record, the result of its request, and the result of its blind control.
Reply = tuple[Record, Result, Result]


class Asked(Task):
    """It is scored by making each record's request, so what is scored is what is served."""

    def results(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[tuple[Record, Result]]:
        for group, queries, _ in self._queries(model, records, encode_images):
            yield from zip(chain(*group), self._ask(model, queries, advance), strict=True)

    def replies(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[Reply]:
        for group, queries, blind_queries in self._queries(model, records, encode_images):
            results = self._ask(model, queries, advance)
            if self.images_asked:
                blind = self._ask(model, blind_queries, advance)
            else:
                # With no image to change, each is given the result of a record about another.
                starts = np.roll(np.cumsum([0, *map(len, group[:-1])]), 1)
                blind = [results[row] for row in starts.repeat(list(map(len, group)))]
            yield from zip(chain(*group), results, blind, strict=True)

    def _ask(self, model: Model, queries: Sequence[Query], advance: Advance) -> list[Result]:
        results: list[Result] = []
        for start in range(0, len(queries), REQUESTS_AT_ONCE):
            results += self.answer(model, queries[start : start + REQUESTS_AT_ONCE])
            advance(len(results) - start)
        return results

    def _queries(
        self, model: Model, records: Sequence[Record], encode_images: EncodeImages
    ) -> Iterator[tuple[list[list[Record]], list[Query], list[Query]]]:
        """Records by image; their requests; and the same with the images before their own."""
        requests = dict(zip(records, self.requests(records), strict=True))
        for group in group_by_image(records, IMAGES_AT_ONCE):
            asked = list(chain.from_iterable(group.values()))
            digests = sorted({image for record in asked for image in self.images_of(record)})
            images, rows = encode_images(digests), {one: n for n, one in enumerate(digests)}
            wordings = [self.wordings(requests[record]) for record in asked]
            distinct = list(dict.fromkeys(chain.from_iterable(wordings)))
            texts = dict(zip(distinct, model.encode_texts(distinct), strict=True))
            own, blind = (
                [
                    Query(
                        [images[rows[image] - shift] for image in self.images_of(record)],
                        [texts[wording] for wording in some],
                        requests[record],
                        [record.size] if record.size else [],
                    )
                    for record, some in zip(asked, wordings, strict=True)
                ]
                for shift in (0, 1)
            )
            yield list(group.values()), own, blind


class Answered(Asked):
    headline_metrics: ClassVar[tuple[str, ...]] = ("accuracy",)

    @abstractmethod
    def judge(self, record: Record, result: Result) -> float:
        """The credit that the result of a record's request earns."""

    def derive(self, judged: Sequence[tuple[Record, Score]]) -> Iterator[Score]:
        """Further metrics, which follow from the first."""
        return iter(())

    def score(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[Score]:
        metric = self.headline_metrics[0]
        judged = [
            (record, part(metric, record, *(self.judge(record, one) for one in results)))
            for record, *results in self.replies(model, records, encode_images, advance)
        ]
        yield from (score for _, score in judged)
        yield from self.derive(judged)


class Labelled(Answered):
    """Each text is given one of the labels that the model was trained with."""

    labelled = True

    def accepts(self, images: int, texts: int) -> bool:
        return images == self.images_each and texts > 0

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        rows = iter(model.fuse(self.head, pairs_of(queries))[:: self.images_each])
        labels = model.labels[self.name]
        return [{"answers": [ranked(next(rows), labels) for _ in q.texts]} for q in queries]


def part(metric: str, record: Record, value: float, blind: float) -> Score:
    return Score(metric, record.id, subject(record), record.tags, float(value), float(blind))


def whole(metric: str, value: float, blind: float, count: int) -> Score:
    return Score(metric, "", "", (), float(value), float(blind), count)


def pairs_of(queries: Sequence[Query]) -> list[tuple[Encoded, Encoded]]:
    """Each text with each of its request's images, in turn."""
    return [(image, text) for query in queries for text in query.texts for image in query.images]


def ranked(logits: NDArray[np.float32], names: Sequence[str]) -> Result:
    weights = np.exp(logits - logits.max())
    candidates = [
        {"answer": names[column], "confidence": float(weights[column] / weights.sum())}
        for column in np.argsort(-logits, kind="stable")[:CANDIDATES]
    ]
    return {**candidates[0], "candidates": candidates}


def with_context(record: Record, text: str) -> str:
    """The context comes last, since it is the end of a long text that is cut."""
    return f"{text} {record.context}" if record.context else text


def all_right(metric: str, scores: Sequence[Score]) -> Score:
    """One example, which is right only if all of these are."""
    first, values = scores[0], [(score.value, score.blind) for score in scores]
    tags = tuple(tag for tag in first.tags if all(tag in score.tags for score in scores))
    value, blind = map(min, zip(*values, strict=True))
    return Score(metric, first.example, first.image, tags, value, blind)
