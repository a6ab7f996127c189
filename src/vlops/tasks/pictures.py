"""Text to image."""

import base64
import io
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlops.core.preprocessing import to_pixels
from vlops.core.records import Record
from vlops.tasks.answers import Asked, part
from vlops.tasks.base import Advance, EncodeImages, Model, Query, Result, Score, ignore

MOST_TEXTS = 16


class TextToImage(Asked):
    name = "text_to_image"
    head = "drawing"
    takes = f"no image, and 1 to {MOST_TEXTS} texts"
    example = ("a red circle at the top left",)
    images_asked = 0
    headline_metrics = ("likeness",)

    def request(self, record: Record) -> list[str]:
        return [record.caption] if record.caption else []

    def accepts(self, images: int, texts: int) -> bool:
        return not images and 0 < texts <= MOST_TEXTS

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        drawn = model.draw([text for query in queries for text in query.texts])
        pictures = ({"png": _png(pixels), "confidence": chance} for pixels, chance in drawn)
        return [{"pictures": [next(pictures) for _ in query.texts]} for query in queries]

    def score(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[Score]:
        for record, *results in self.replies(model, records, encode_images, advance):
            wanted = encode_images(record.images)[0].states
            files = (base64.b64decode(result["pictures"][0]["png"]) for result in results)
            drawn = (to_pixels(file, len(wanted)) for file in files)
            yield part("likeness", record, *(likeness(one, wanted) for one in drawn))


def likeness(drawn: NDArray[np.uint8], wanted: NDArray[np.uint8]) -> float:
    """The correlation of two pictures' pixels, moved to lie between 0 and 1."""
    one, other = (pixels.ravel() - pixels.mean() for pixels in (drawn, wanted))
    return 0.5 + 0.5 * float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-9))


def _png(pixels: NDArray[np.uint8]) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
