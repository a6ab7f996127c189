import base64
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from vlops.core import images
from vlops.core.errors import RefusedError
from vlops.core.images import decode_image, decode_with_orientation

RED = (200, 30, 30)
# 64 x 32, red on the left and blue on the right, with EXIF orientation 6.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAADRpbG9jAAAAAERAAAIAAQAAAAAB7AABAAAAAAAAAIcAAgAAAAACcwABAAAAAAAAACQAAAA4aWluZgAAAAAA"
    "AgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADm"
    "aXBjbwAAAHZodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAq"
    "QgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQAN"
    "AAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xhcAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBp"
    "eGkAAAAAAwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEAAQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEA"
    "AQAAALNtZGF0AAAAgygBrwngPfMi///yPzf//LDOy/vFxFe//8dbw7/Ulg//5BV6YSgwK4fJZOV/OjuvTe0nzRSLF6VX"
    "ROUsfyV5YE0dz5ScPKu0k7mrR5Zm03rO8lbypFTqxOw5etvY1hyVJ2YWxFMxWkiECHU6E8t7/aXrC6g/pw39+aqK+UFz"
    "2Mj7hoeOAAAABkV4aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def noise(size=(64, 64)):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(noise((40, 20)), format, exif=exif)
    picture, found = decode_with_orientation(data)
    assert found == orientation
    assert picture.size == ((20, 40) if orientation > 4 else (40, 20))
    assert picture.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()


def test_heic_is_turned_once():
    picture, orientation = decode_with_orientation(HEIC)
    assert (picture.size, orientation) == ((32, 64), 6)
    assert picture.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled_and_not_clipped(format):
    deep = Image.fromarray(np.array([[0, 16384, 32768, 65535]], np.uint16))
    assert np.asarray(decode_image(encode(deep, format)))[0, :, 0].tolist() == [0, 64, 128, 255]


def test_grey_of_unknown_range_is_refused():
    with pytest.raises(RefusedError, match="grey levels"):
        decode_image(encode(Image.new("F", (4, 4), 300.0), "TIFF"))


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("RGB", (8, 8), RED).convert("CMYK"), "JPEG", RED),
        (Image.new("RGB", (8, 8), RED).quantize(), "PNG", RED),
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "TIFF", (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (*RED, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
    ],
)
def test_colours_are_those_that_a_viewer_shows(image, format, colour):
    assert decode_image(encode(image, format)).getpixel((4, 4)) == pytest.approx(colour, abs=3)


def test_a_transparent_palette_entry_is_white():
    data = encode(Image.new("RGB", (8, 8), RED).quantize(), transparency=0)
    assert decode_image(data).getpixel((0, 0)) == (255, 255, 255)


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, colour in ((swapped, RED[::-1]), (b"broken", RED)):
        data = encode(Image.new("RGB", (8, 8), RED), icc_profile=profile)
        assert decode_image(data).getpixel((0, 0)) == pytest.approx(colour, abs=2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_half_a_file_is_refused(format):
    data = HEIC if format == "HEIF" else encode(noise(), format)
    with pytest.raises(RefusedError, match="not a"):
        decode_image(data[: len(data) // 2])


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF"]), st.integers(0, 150), st.integers(0, 255))
def test_a_damaged_file_decodes_or_is_refused(format, position, value):
    data = bytearray(encode(noise((16, 16)), format))
    data[position] = value
    try:
        assert decode_image(bytes(data)).mode == "RGB"
    except RefusedError as error:
        assert str(error)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [15_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(encode(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(RefusedError, match="210 megapixels"):
        decode_image(bytes(data))


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 2**20)
    with pytest.raises(RefusedError, match="1 MiB"):
        decode_image(bytes(2**20 + 1))
