"""The one image decoder, shared by import, training and serving."""

import io
import struct
import warnings
from functools import lru_cache

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from vlops.core.errors import RefusedError

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "GIF", "BMP")
# The largest phone cameras take 200 megapixels.
MAX_PIXELS = 210_000_000
MAX_BYTES = 256 * 2**20

# What turns the stored pixels upright, by EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow's plugins report damage in all of these ways.
DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, struct.error)

pi_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.simplefilter("error", Image.DecompressionBombWarning)


def decode_image(data: bytes) -> Image.Image:
    """Decode a file in full, to the upright RGB picture that a viewer shows."""
    return decode_with_orientation(data)[0]


def decode_with_orientation(data: bytes) -> tuple[Image.Image, int]:
    """The picture, and the EXIF orientation (1 to 8) by which it was turned upright."""
    check_file_size(len(data))
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # The TIFF and HEIF decoders turn the picture themselves, and then reset the tag.
        declared = image.info.get("original_orientation") or _orientation(image)
        image.load()
        turn = TURNS.get(_orientation(image))
        picture = _to_rgb(image)
    except UnidentifiedImageError:
        raise RefusedError("not a JPEG, PNG, WebP, TIFF, HEIC, GIF or BMP image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RefusedError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except DAMAGE as error:
        raise RefusedError(f"not a whole image: {error}") from None
    return picture if turn is None else picture.transpose(turn), declared


def check_file_size(size: int) -> None:
    if size > MAX_BYTES:
        raise RefusedError(f"over the limit of {MAX_BYTES // 2**20} MiB for an image file")


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, struct.error):  # Viewers ignore damaged metadata.
        return 1
    return int(value) if value in TURNS else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith(("I", "F")):
        image = _narrow(image)
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
        image = image.convert("RGBA").convert("L" if image.mode in ("L", "LA") else "RGB")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def _narrow(image: Image.Image) -> Image.Image:
    """Scale deep grey to 8 bits, where Pillow would clip it."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise RefusedError(f"grey levels outside 0 to {white}: save it with 8 or 16 bits")
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion that a colour profile asks for. Like a viewer, ignore one that is broken."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB"):
            return None
        # Without its one-pixel cache, a transform can be shared by threads.
        target, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None
