"""From bytes and text to a model's inputs. Training and serving both call this and only this."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Encoding, Tokenizer

from vlops.core.images import decode_image

# One text, or two that are read as one, such as a question and a choice.
Wording = str | tuple[str, str]


def to_pixels(data: bytes, size: int) -> NDArray[np.uint8]:
    return squash(decode_image(data), size)


def squash(picture: Image.Image, size: int) -> NDArray[np.uint8]:
    """A picture as (size, size, 3) bytes. It is not cropped, which could lose the subject."""
    return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))


def to_tokens(tokenizer: Tokenizer, texts: Sequence[Wording]) -> list[Encoding]:
    """Tokenize texts. The tokenizer holds the length limit, and cuts the longer of two first."""
    # A user who types "[MASK]" means those six characters.
    tokenizer.encode_special_tokens = True
    return tokenizer.encode_batch(
        [
            tidy(text) if isinstance(text, str) else tuple(_cut(tokenizer, part) for part in text)
            for text in texts
        ]
    )


def pad(rows: Sequence[NDArray]) -> tuple[NDArray, NDArray[np.bool_]]:
    """Stack rows of different lengths, with a mask that is true where they are real."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((*mask.shape, *rows[0].shape[1:]), rows[0].dtype)
    for slot, row in zip(padded, rows, strict=True):
        slot[: len(row)] = row
    return padded, mask


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _cut(tokenizer: Tokenizer, text: str) -> str:
    """As much as fits alone. The tokenizer would pair off all that overflows from two texts."""
    text = tidy(text)
    return text[: max(end for _, end in tokenizer.encode(text).offsets)]
