"""From bytes and text to a model's inputs. Training and serving both call this and only this."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Encoding, Tokenizer

from vlops.core.images import decode_image


def to_pixels(data: bytes, size: int) -> NDArray[np.uint8]:
    """An image file as (size, size, 3) bytes. It is squashed, as a crop could lose the subject."""
    return np.asarray(decode_image(data).resize((size, size), Image.Resampling.BICUBIC))


def to_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Encoding]:
    """Tokenize texts. The tokenizer holds the length limit."""
    # A user who types "[MASK]" means those six characters.
    tokenizer.encode_special_tokens = True
    return tokenizer.encode_batch([unicodedata.normalize("NFC", text.strip()) for text in texts])


def pad(rows: Sequence[NDArray]) -> tuple[NDArray, NDArray[np.bool_]]:
    """Stack rows of different lengths, with a mask that is true where they are real."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((*mask.shape, *rows[0].shape[1:]), rows[0].dtype)
    padded[mask] = np.concatenate(rows)
    return padded, mask
