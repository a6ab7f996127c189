"""Tasks that are answered in the model's own words: captions and translations."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import ClassVar

import numpy as np

from vlops.core.records import Record
from vlops.core.script import CAPTION, TRANSLATION, Cue, Writing
from vlops.tasks.answers import Asked, Reply, part, whole
from vlops.tasks.base import NOTHING, Advance, EncodeImages, Model, Query, Result, Score, ignore
from vlops.tasks.text_metrics import bleu, cider_d, rouge_l


class Written(Asked):
    head = "writing"
    headline_metrics: ClassVar[tuple[str, ...]] = ("cider_d",)
    cue: ClassVar[Cue]
    # The result's key, which has an item for each image and text.
    key: ClassVar[str]

    @abstractmethod
    def written(self, record: Record) -> str:
        """What the model should learn to write."""

    def references(self, record: Record) -> list[str]:
        """Of a merged record, which keeps them in its `explanations`."""
        return list(record.explanations)

    def said(self, result: Result) -> str:
        """What is compared with the references."""
        return result[self.key][0]["text"]

    def describe(self, writing: Writing) -> Result:
        return {"text": writing.text, "confidence": float(np.exp(writing.log_chances.mean()))}

    def texts(self, records: Iterable[Record]) -> list[str]:
        return [text for r in self.select(records) for text in (*self.request(r), self.written(r))]

    def merge(self, records: Sequence[Record]) -> list[Record]:
        """Records with the same request give one another's references."""
        alike: dict[object, list[Record]] = {}
        for record in sorted(records, key=lambda record: record.id):
            alike.setdefault((record.images, *self.request(record)), []).append(record)
        return [
            replace(
                some[0],
                explanations=tuple(map(self.written, some)),
                tags=tuple(sorted({tag for record in some for tag in record.tags})),
            )
            for some in alike.values()
        ]

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        pairs = [[(i, text) for i in q.images for text in q.texts or [NOTHING]] for q in queries]
        writings, results = iter(model.write(self.cue, [p for some in pairs for p in some])), []
        for some in pairs:
            own = list(islice(writings, len(some)))
            cut = {"truncated": True} if any(writing.truncated for writing in own) else {}
            results.append({self.key: list(map(self.describe, own)), **cut})
        return results

    def score(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[Score]:
        return self.judge_all(list(self.replies(model, records, encode_images, advance)))

    def judge_all(self, replies: Sequence[Reply]) -> Iterator[Score]:
        records, *results = zip(*replies, strict=True)
        references = list(map(self.references, records))
        own, blind = (list(map(self.said, some)) for some in results)
        for metric in (cider_d, rouge_l):
            values = metric(own, references), metric(blind, references)
            for record, *both in zip(records, *values, strict=True):
                yield part(metric.__name__, record, *both)
        yield whole("bleu_4", bleu(own, references), bleu(blind, references), len(records))


class Captioning(Written):
    name = "captioning"
    takes = "one or more images"
    example = ()
    cue = Cue(CAPTION)
    key = "captions"

    def has_labels(self, record: Record) -> bool:
        return bool(record.caption)

    def request(self, record: Record) -> list[str]:
        return []

    def written(self, record: Record) -> str:
        return str(record.caption)

    def accepts(self, images: int, texts: int) -> bool:
        return images > 0 and not texts


class Translation(Written):
    name = "translation"
    takes = "one image and one or more texts about it"
    example = ("The shape is red.",)
    cue = Cue(TRANSLATION)
    key = "translations"

    def request(self, record: Record) -> list[str]:
        text = record.text or record.wording
        return [text] if text and record.translation else []

    def written(self, record: Record) -> str:
        return str(record.translation)

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1 and texts > 0
