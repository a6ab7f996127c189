"""The one image decoder, shared by import, training and serving."""

import io

from PIL import Image, ImageOps

from vlops.core.errors import RefusedError


def decode_image(data: bytes) -> Image.Image:
    """Decode a file in full, to the upright RGB picture that a viewer shows."""
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    except OSError as error:
        raise RefusedError(f"not a whole image: {error}") from None
