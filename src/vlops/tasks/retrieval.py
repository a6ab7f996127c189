"""Retrieval: shortlist by embedding, then re-rank by match score."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from vlops.core.records import Record
from vlops.tasks.answers import part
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
)

GALLERY_IMAGES = 1000
SHORTLIST = 10
CUTOFFS = (1, 5, 10)


class Retrieval(Task):
    name = "retrieval"
    head = "matching"
    takes = "images, texts or both"
    example = ("a red circle",)
    headline_metrics = ("image_to_text_r1", "text_to_image_r1")

    def request(self, record: Record) -> list[str]:
        return [record.caption] if record.caption else []

    def accepts(self, images: int, texts: int) -> bool:
        return images + texts > 0

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        pairs = [pair for query in queries for pair in product(query.images, query.texts)]
        matches = iter(match_scores(model.fuse(self.head, pairs)))
        return [
            {
                "image_embeddings": [image.embedding.tolist() for image in query.images],
                "text_embeddings": [text.embedding.tolist() for text in query.texts],
                "match": [[next(matches) for _ in query.texts] for _ in query.images],
            }
            for query in queries
        ]

    def score(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[Score]:
        for gallery in group_by_image(records, GALLERY_IMAGES):
            yield from self._score_gallery(model, gallery, encode_images(list(gallery)))

    def _score_gallery(
        self, model: Model, gallery: dict[str, list[Record]], images: Sequence[Encoded]
    ) -> Iterator[Score]:
        # A caption that several images share is one item, and right for each of them.
        columns: dict[str, int] = {}
        links = [
            (row, columns.setdefault(caption, len(columns)), record)
            for row, records in enumerate(gallery.values())
            for record, caption in zip(records, self.texts(records), strict=True)
        ]
        correct = np.zeros((len(images), len(columns)), bool)
        for row, column, _ in links:
            correct[row, column] = True
        blind = np.roll(correct, 1, axis=0)

        to_text, to_image = rerank(model, images, model.encode_texts(list(columns)))
        text_ranks = first_correct(to_text, correct), np.roll(first_correct(to_text, blind), -1)
        image_ranks = first_correct(to_image, correct.T), first_correct(to_image, blind.T)
        for cutoff in CUTOFFS:
            for row, (image, records) in enumerate(gallery.items()):
                tags = tuple(sorted({tag for record in records for tag in record.tags}))
                hit, blind_hit = (float(ranks[row] < cutoff) for ranks in text_ranks)
                yield Score(f"image_to_text_r{cutoff}", image, image, tags, hit, blind_hit)
            for _, column, record in links:
                hits = (ranks[column] < cutoff for ranks in image_ranks)
                yield part(f"text_to_image_r{cutoff}", record, *hits)


def match_scores(logits: NDArray[np.float32]) -> list[float]:
    """The logistic function, in a form that cannot overflow."""
    return (0.5 + 0.5 * np.tanh(logits / 2)).tolist()


def rerank(
    model: Model, images: Sequence[Encoded], texts: Sequence[Encoded]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Match logits of texts by image and of images by text: -inf for all but the shortlist."""
    similarity = np.stack([i.embedding for i in images]) @ np.stack([t.embedding for t in texts]).T
    for_images, for_texts = _shortlist(similarity), _shortlist(similarity.T).T
    chosen = for_images | for_texts
    logits = np.full_like(similarity, -np.inf)
    pairs = [(images[row], texts[column]) for row, column in np.argwhere(chosen).tolist()]
    logits[chosen] = model.fuse(Retrieval.head, pairs)
    return np.where(for_images, logits, -np.inf), np.where(for_texts, logits, -np.inf).T


def first_correct(scores: NDArray[np.float32], correct: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each row, how many wrong items come before a right one. Ties and NaN count against."""
    best = np.where(correct, scores, -np.inf).max(axis=1, keepdims=True)
    return np.count_nonzero(~(scores < best) & ~correct, axis=1)


def _shortlist(similarity: NDArray[np.float32]) -> NDArray[np.bool_]:
    size = min(SHORTLIST, similarity.shape[1])
    chosen = np.zeros(similarity.shape, bool)
    np.put_along_axis(chosen, np.argpartition(-similarity, size - 1)[:, :size], True, axis=1)
    return chosen
