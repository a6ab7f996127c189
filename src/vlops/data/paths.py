"""Finding the image file that a record names, and never outside the image folder."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from vlops.core.errors import RefusedError, UsageError
from vlops.data.values import to_text

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".heic", ".heif", ".gif", ".bmp"}
# What COCO and Flickr put around a photo's number.
WRAPPING = re.compile(r"^(coco_[a-z]+\d{4}_)?0*(?=\d)|(?<=\d)_[0-9a-f]{10}$")
ELSEWHERE = re.compile(r"[a-z]:/|//|[a-z][a-z0-9]*://", re.IGNORECASE)
LABEL_STUDIO_UPLOAD = re.compile(r"/upload/\d+/[0-9a-f]{8}-")


class PhotoId(str):
    """An image as a published set names it. Its file may have another prefix, suffix or folder."""

    def __new__(cls, value: object) -> Self:
        return super().__new__(cls, to_text(value) or "")


def photo_key(name: str) -> str:
    """What the names of one photo have in common."""
    path = PurePosixPath(unicodedata.normalize("NFC", name.strip().replace("\\", "/")).lower())
    return WRAPPING.sub("", path.stem if path.suffix in SUFFIXES else path.name)


def image_files(folder: Path) -> Iterator[Path]:
    """The images below a folder, in order, leaving out what is hidden."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.suffix.lower() in SUFFIXES)


class ImageFolder:
    """Where the images of one labels file lie: in `given`, or else beside it or in `images/`."""

    def __init__(self, home: Path, given: Path | None) -> None:
        if given and not given.is_dir():
            raise UsageError(f"--images should name a folder, and {given} is not one.")
        self._home, self._given = home.resolve(), given
        self._roots = [given.resolve()] if given else [self._home, (home / "images").resolve()]

    def find(self, name: str) -> Path:
        written = name.replace("\\", "/")
        foreign, outside = _is_foreign(name), False
        for candidate in _tails(written) if foreign else [written]:
            for path in self._spellings(candidate):
                if not any(path.startswith(os.path.join(root, "")) for root in self._roots):  # noqa: PTH118
                    outside = outside or os.path.lexists(path) or ".." in written.split("/")
                elif os.path.isfile(path):  # noqa: PTH113
                    return Path(path)
        folder, alike = self._roots[0], self._by_key.get(photo_key(written), [])
        if isinstance(name, PhotoId) and len(alike) == 1:
            return alike[0]
        if outside and not foreign:
            raise RefusedError(f"lies outside the image folder {folder}: see --images")
        if alike:
            shown = " or ".join(os.path.relpath(path, folder) for path in alike[:3])
            raise RefusedError(f"no such file in {folder}. Did you mean {shown}?")
        raise RefusedError(f"no such file in {folder}")

    def _spellings(self, name: str) -> Iterator[str]:
        # macOS stores the accents of file names apart from their letters.
        for form in dict.fromkeys(unicodedata.normalize(form, name) for form in ("NFC", "NFD")):
            for base in dict.fromkeys((*self._roots, self._home)):
                yield os.path.realpath(f"{base}/{form}" if form[:1] != "/" else form)

    @cached_property
    def _by_key(self) -> dict[str, list[Path]]:
        # Published sets often keep their labels in a folder beside `images/`.
        beside = [] if self._given else [(self._home.parent / "images").resolve()]
        index = defaultdict(list)
        for roots in (self._roots, beside):
            files = ((root, file.resolve()) for root in roots for file in image_files(root))
            for file in dict.fromkeys(file for root, file in files if file.is_relative_to(root)):
                index[photo_key(file.name)].append(file)
            if index:
                break
        return index


def confused_names(found: Mapping[str, Path]) -> dict[str, RefusedError]:
    """The paths from elsewhere that reach one file only by losing what tells them apart."""
    origins: dict[Path, dict[str, str]] = defaultdict(dict)
    for name, path in found.items():
        written = unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()
        if "/" in written and _is_foreign(name):
            origins[path][name] = ELSEWHERE.sub("", written, count=1)
    advice = "Lay the images out in the folders that their paths name"
    return {
        name: RefusedError(f"{name}: other paths also lead to {path}. {advice}")
        for path, names in origins.items()
        if len(set(names.values())) > 1
        for name in names
    }


def _is_foreign(name: str) -> bool:
    return isinstance(name, PhotoId) or bool(ELSEWHERE.match(name.replace("\\", "/")))


def _tails(name: str) -> Iterator[str]:
    """Ever shorter ends of a path from another machine."""
    for whole in dict.fromkeys((name, LABEL_STUDIO_UPLOAD.sub("/", name))):
        parts = [part for part in whole.split("/") if part]
        yield from ("/".join(parts[start:]) for start in range(len(parts)))
