"""Phrase grounding: the boxes of the things that a sentence names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from vlops.core.errors import UsageError
from vlops.core.preprocessing import Wording, tidy
from vlops.core.records import Record
from vlops.tasks.answers import Asked, pairs_of, part
from vlops.tasks.base import Advance, EncodeImages, Model, Query, Result, Score, ignore
from vlops.tasks.boxes import LEAST_IOU, iou, region_at
from vlops.tasks.text_metrics import LETTER

Span = tuple[int, int]

CUTOFFS = (1, 5, 10)
# With no phrases to find, these decide which boxes are given, and which words each is given.
LEAST_CONFIDENCE = 0.5
LEAST_SHARE_OF_BEST_TOKEN = 0.3


class Phrase(str):
    """A record's phrase. Its place is known, where that of a client's has to be looked for."""

    span: Span


class Grounding(Asked):
    """The head gives a row for each query: its box, then its chance of being each token's."""

    name = "grounding"
    head = "grounding"
    joins_texts = True
    takes = "one image, then a sentence and, if you like, phrases of it to find"
    example = ("a red circle and a blue square",)
    headline_metrics = ("any_box_r1",)

    def has_labels(self, record: Record) -> bool:
        """A sentence whose regions were sought, and are none, teaches that nothing is there."""
        return bool(record.wording and (_named(record) if record.regions else record.size))

    def merge(self, records: Sequence[Record]) -> list[Record]:
        """Such a sentence has no phrase to score."""
        return [record for record in records if record.regions]

    def request(self, record: Record) -> list[str]:
        text, spans = str(record.wording), _named(record)
        phrases = [Phrase(text[start:end]) for start, end in spans]
        for phrase, span in zip(phrases, spans, strict=True):
            phrase.span = tidied(text, span)
        return [text, *phrases]

    def wordings(self, texts: Sequence[str]) -> list[Wording]:
        return [texts[0]]

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1 and texts > 0

    def check(self, texts: Sequence[str]) -> None:
        _locate(texts)

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        results = []
        for query, rows in zip(queries, model.fuse(self.head, pairs_of(queries)), strict=True):
            spans = zip(query.typed[1:], _locate(query.typed), strict=True)
            found = [_find(query, rows, span) | {"words": phrase} for phrase, span in spans]
            results.append({"regions": found or list(_find_all(query, rows))})
        return results

    def score(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[Score]:
        for record, *results in self.replies(model, records, encode_images, advance):
            for number, ((start, end), boxes) in enumerate(_named(record).items()):
                phrase = replace(record, id=f"{record.id}:{start}-{end}")
                merged = [*np.min(boxes, axis=0)[:2], *np.max(boxes, axis=0)[2:]]
                for protocol, wanted in (("any_box", boxes), ("merged_boxes", [merged])):
                    ranks = [_first_hit(one["regions"][number], wanted) for one in results]
                    for cutoff in CUTOFFS:
                        yield part(f"{protocol}_r{cutoff}", phrase, *(n < cutoff for n in ranks))


def tokens_in(span: Span, offsets: Sequence[Span]) -> list[int]:
    return [n for n, (start, end) in enumerate(offsets) if max(start, span[0]) < min(end, span[1])]


def tidied(text: str, span: Span) -> Span:
    """Where a span lies once spaces are stripped and accents are joined to their letters."""
    start, end = (len(tidy(f"{text[:place]}.")) - 1 for place in span)
    return start, end


def _named(record: Record) -> dict[Span, list[tuple[float, ...]]]:
    """The boxes of each phrase, in the order of the text."""
    boxes = defaultdict(list)
    for region in record.regions:
        for span in () if region.crowd else region.spans:
            boxes[span].append(region.box)
    return dict(sorted(boxes.items()))


def _locate(texts: Sequence[str]) -> list[Span]:
    """Each phrase's next place after the one before it, as whole words if it has such a place."""
    sentence, spans, before = tidy(texts[0]), [], (0, 0)
    for number, phrase in enumerate(texts[1:], 2):
        if isinstance(phrase, Phrase):
            spans.append(phrase.span)
            continue
        text = re.escape(tidy(phrase))
        patterns = (re.compile(one, re.IGNORECASE) for one in (rf"(?<!\w){text}(?!\w)", text))
        matches = (one.search(sentence, start) for one in patterns for start in (*before[::-1], 0))
        if not (match := next(filter(None, matches), None)):
            raise UsageError(f"Text {number} is not a part of the first text, as a phrase must be.")
        spans.append(before := match.span())
    return spans


def _find(query: Query, rows: NDArray, span: Span) -> Result:
    if not (tokens := tokens_in(span, query.texts[0].offsets)):
        return {"box": None, "confidence": 0.0, "candidates": []}
    chances = rows[:, 4:][:, tokens]
    best = np.argsort(-chances.max(axis=1), kind="stable")[: max(CUTOFFS)]
    candidates = [region_at(rows[n], min(1, chances[n].sum()), *query.sizes) for n in best]
    return {**candidates[0], "candidates": candidates}


def _find_all(query: Query, rows: NDArray) -> Iterator[Result]:
    sentence, offsets = tidy(query.typed[0]), query.texts[0].offsets
    words = [word.span() for word in re.finditer(f"{LETTER}+", sentence)]
    tokens = {word: tokens_in(word, offsets) for word in words}
    for row in sorted(rows, key=lambda row: -row[4:].sum()):
        if (confidence := min(1, row[4:].sum())) < LEAST_CONFIDENCE:
            break
        named = row[4:] >= LEAST_SHARE_OF_BEST_TOKEN * row[4:].max()
        own = {word for word in words if named[tokens[word]].any()}
        # Neighbours keep what lies between them, as in "T-shirt".
        runs = (list(run) for is_own, run in groupby(words, own.__contains__) if is_own)
        text = " ".join(sentence[run[0][0] : run[-1][1]] for run in runs)
        yield region_at(row, confidence, *query.sizes) | {"words": text}


def _first_hit(region: Result, wanted: Sequence[Sequence[float]]) -> float:
    for rank, candidate in enumerate(region["candidates"]):
        if any(iou(candidate["box"], box) >= LEAST_IOU for box in wanted):
            return rank
    return np.inf
