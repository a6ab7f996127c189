"""What is measured of an image, once, when it is first seen."""

import hashlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from vlops.core.images import decode_with_orientation

THUMBNAIL = 16
# Light and sharpness are measured near this size, which is about what a model sees.
WORKING_SIZE = 256
# The eight slowest cosines across a thumbnail.
COSINES = np.cos(np.pi / THUMBNAIL * np.outer(np.arange(8), np.arange(THUMBNAIL) + 0.5))


class Facts(NamedTuple):
    sha256: str
    # The file's name when it was first imported.
    name: str
    file_size: int
    # Of the upright picture.
    width: int
    height: int
    orientation: int
    # Grey levels from 0 to 255: the mean, the 99th percentile and the standard deviation.
    brightness: float
    highlights: float
    contrast: float
    # The root mean square of the Laplacian.
    sharpness: float
    # A perceptual hash finds likely copies, and 16 x 16 RGB pixels confirm them.
    phash: int
    thumbnail: bytes


SCHEMA = pa.schema(
    (name, {str: pa.string(), int: pa.int64(), float: pa.float32(), bytes: pa.binary()}[kind])
    for name, kind in Facts.__annotations__.items()
)


def measure(data: bytes, name: str = "") -> Facts:
    """Decode an image file in full and measure it. Raises RefusedError if it is not whole."""
    return measure_picture(data, *decode_with_orientation(data), name)


def measure_picture(data: bytes, image: Image.Image, orientation: int, name: str = "") -> Facts:
    """The same, for a file that has been decoded already."""
    small = image.reduce(max(1, round(max(image.size) / WORKING_SIZE)))
    thumbnail = small.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.HAMMING)
    grey = small.convert("L")
    shares, levels = np.array(grey.histogram()) / (grey.width * grey.height), np.arange(256)
    brightness = shares @ levels
    return Facts(
        sha256=hashlib.sha256(data).hexdigest(),
        name=name,
        file_size=len(data),
        width=image.width,
        height=image.height,
        orientation=orientation,
        brightness=float(brightness),
        highlights=float(np.searchsorted(shares.cumsum(), 0.99)),
        contrast=float(np.sqrt(shares @ (levels - brightness) ** 2)),
        sharpness=_sharpness(np.asarray(grey)),
        phash=_perceptual_hash(thumbnail),
        thumbnail=thumbnail.tobytes(),
    )


def _sharpness(grey: np.ndarray) -> float:
    # In place and in small integers, as fresh arrays of floats would cost as much as decoding.
    edges = grey[1:-1, 1:-1] * np.int16(-4)
    for neighbours in (grey[:-2, 1:-1], grey[2:, 1:-1], grey[1:-1, :-2], grey[1:-1, 2:]):
        edges += neighbours
    return float(np.sqrt(np.einsum("ij,ij", edges, edges, dtype=np.int64) / max(edges.size, 1)))


def _perceptual_hash(thumbnail: Image.Image) -> int:
    # The channels count alike, since yellow on white has next to no contrast in luminance.
    waves = COSINES @ np.asarray(thumbnail).mean(axis=2) @ COSINES.T
    # Symmetric pictures have many waves of size zero; the margin keeps noise from setting them.
    margin = 0.01 * np.abs(waves.flat[1:]).max() + 1
    return int.from_bytes(np.packbits(waves > np.median(waves) + margin).tobytes(), signed=True)
