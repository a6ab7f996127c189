"""Visual question answering, scored by the VQA challenge's accuracy."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from vlops.core.records import Record
from vlops.tasks.base import (
    EncodeImages,
    Model,
    Query,
    Result,
    Score,
    Task,
    group_by_image,
    label_key,
)

IMAGES_AT_ONCE = 256
CANDIDATES = 5
# With fewer answers than this, no label could earn full credit by the challenge's rule.
CROWD = 4

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
ARTICLES = {"a", "an", "the"}
NUMBERS = {"none": "0"} | {
    word: str(number)
    for number, word in enumerate("zero one two three four five six seven eight nine ten".split())
}
CONTRACTIONS = {
    word.replace("'", ""): word
    for word in """ain't aren't can't could've couldn't didn't doesn't don't hadn't hasn't haven't
    he'd he's how'd how'll how's isn't it'd it'll ma'am might've mightn't must've mustn't needn't
    o'clock shan't should've shouldn't that's there'd there's they'd they'll they're they've wasn't
    we've weren't what'll what're what's what've when's where'd where's who'd who'll who's who've
    why's won't would've wouldn't y'all you'd you'll you're you've""".split()
}


class Vqa(Task):
    name = "vqa"
    head = "answering"
    takes = "one image and one or more questions"
    headline_metrics = ("accuracy",)

    def text(self, record: Record) -> str | None:
        return record.question if record.answers and len(record.images) == 1 else None

    def targets(self, record: Record) -> dict[str, float]:
        return {answer: credit(answer, record.answers) for answer in record.answers}

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1 and texts > 0

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        pairs = [(query.images[0], text) for query in queries for text in query.texts]
        rows = iter(model.fuse(self.head, pairs))
        labels = model.labels[self.name]
        return [{"answers": [_decode(next(rows), labels) for _ in q.texts]} for q in queries]

    def score(
        self, model: Model, records: Sequence[Record], encode_images: EncodeImages
    ) -> Iterator[Score]:
        labels = model.labels[self.name]
        for group in group_by_image(records, IMAGES_AT_ONCE):
            images = encode_images(list(group))
            asked = [(row, record) for row, some in enumerate(group.values()) for record in some]
            questions = model.encode_texts(self.texts([record for _, record in asked]))
            # Each question is put to its own image, then blind: to the image before that.
            pairs = [
                (images[row - shift], question)
                for (row, _), question in zip(asked, questions, strict=True)
                for shift in (0, 1)
            ]
            choices = model.fuse(self.head, pairs).argmax(axis=1).reshape(-1, 2)
            for (_, record), chosen in zip(asked, choices, strict=True):
                credits = (credit(labels[label], record.answers) for label in chosen)
                yield Score("accuracy", record.id, record.images[0], record.tags, *credits)


def credit(answer: str, references: Sequence[str]) -> float:
    """For a crowd's answers, the mean of min(1, matches / 3) as each is left out in turn."""
    if len(references) < CROWD:
        # These are a team's own labels, among which "B+" is not "B-", nor "None" zero.
        return float(label_key(answer) in map(label_key, references))
    matches = [normalize_answer(one) for one in references].count(normalize_answer(answer))
    with_one_less, with_all = min(1, (matches - 1) / 3), min(1, matches / 3)
    return (matches * with_one_less + (len(references) - matches) * with_all) / len(references)


@lru_cache(maxsize=2**16)
def normalize_answer(answer: str) -> str:
    """The challenge's normal form, except that a minus sign stays and nothing becomes empty."""
    original = " ".join(answer.lower().split())
    sign = "-" if re.match(r"-\.?\d", original) else ""
    text = original.removeprefix(sign)
    grouped_digits = re.search(r"\d,\d", text)
    for mark in PUNCTUATION:
        touches_space = f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if touches_space or grouped_digits else " ")
    words = (NUMBERS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).split())
    text = " ".join(CONTRACTIONS.get(word, word) for word in words if word not in ARTICLES)
    return sign + text or original


def _decode(logits: np.ndarray, labels: Sequence[str]) -> Result:
    weights = np.exp(logits - logits.max())
    candidates = [
        {"answer": labels[label], "confidence": float(weights[label] / weights.sum())}
        for label in np.argsort(-logits, kind="stable")[:CANDIDATES]
    ]
    return {**candidates[0], "candidates": candidates}
