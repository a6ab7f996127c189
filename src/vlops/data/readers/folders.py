"""Labels that lie with their images: image folders and WebDataset shards."""

import json
import re
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

from vlops.core.errors import RefusedError
from vlops.core.images import check_file_size
from vlops.data.fields import SPLIT_NAMES
from vlops.data.paths import SUFFIXES, image_files
from vlops.data.readers.source import Embedded, Entry, Source
from vlops.data.values import printable

# The first of these that a folder holds is read in its place.
STAND_INS = ("metadata.*", "*.tar", "*.parquet")
NO_CLASS = ("", "images")
YOLO_LINE = re.compile(r"\s*\d+(\s+-?[01](\.\d+)?|\s+[\d.]+e-\d+){4,}\s*")


def files_of(path: Path) -> list[Path]:
    """The files to read. A folder stands for its metadata files or shards, or else for itself."""
    return next(filter(None, (sorted(path.rglob(pattern)) for pattern in STAND_INS)), [path])


def passed_over(path: Path) -> Iterator[tuple[Path, str]]:
    """A folder's images and shards that are read only if its chosen files name them, and why."""
    if (chosen := files_of(path)) != [path]:
        reason = f"the folder is read through files such as {chosen[0].name}, and none names this"
        # A shard's Parquet file of the same name only describes it.
        stems = {file.with_suffix("") for file in chosen}
        shards = (file for pattern in STAND_INS for file in sorted(path.rglob(pattern)))
        others = (file for file in shards if file.with_suffix("") not in stems)
        yield from ((file, reason) for file in (*image_files(path), *others))


def image_folder(source: Source) -> Iterator[Entry]:
    """`[SPLIT/]LABEL/photo.jpg`, or `photo.jpg` with its captions in `photo.txt`."""
    names = [file.relative_to(source.path) for file in image_files(source.path)]
    classes = _classes_named_like_splits({name.parent for name in names})
    for name in names:
        entry: dict[str, Any] = {"image": name.as_posix()}
        folders = name.parts[:-1]
        if (captions := source.path / name.with_suffix(".txt")).is_file():
            try:
                entry["captions"] = _captions(source.beside(captions).lines())
            except RefusedError as error:
                yield printable(name.with_suffix(".txt").as_posix()), error
                continue
        elif name.parent in classes:
            entry["label"], folders = folders[-1], folders[:-1]
            source.notes[f"The folder {name.parent.name!r} was taken for a class, not a split"] += 1
        elif labels := [one for one in folders if not _is_split(one) and one not in NO_CLASS]:
            entry["label"] = labels[-1]
        yield printable(name.as_posix()), entry | {"split": next(filter(_is_split, folders), None)}


def _classes_named_like_splits(folders: set[Path]) -> set[Path]:
    """Beside `bus` and `car`, and with no other split there, `train` is a vehicle."""
    splits = {folder for folder in folders if _is_split(folder.name)}
    with_classes = {folder.parent for folder in folders - splits if folder.name not in NO_CLASS}
    counts = Counter(folder.parent for folder in splits)
    return {one for one in splits if one.parent in with_classes and counts[one.parent] == 1}


def _is_split(folder: str) -> bool:
    return bool(SPLIT_NAMES.get(folder.lower()))


def _captions(lines: Iterable[str]) -> list[str]:
    captions = list(lines)
    if any(map(YOLO_LINE.fullmatch, captions)):
        raise RefusedError("these are probably YOLO boxes, not captions: export them as COCO")
    return captions


def webdataset(source: Source) -> Iterator[Entry]:
    """Files that follow each other and share a name up to its first dot are one sample."""
    try:
        with tarfile.open(source.path) as tar:
            members = (m for m in tar if m.isfile() and PurePosixPath(m.name).name[0] != ".")
            for key, files in groupby(members, _sample_key):
                try:
                    yield f"sample {key!r}", _sample(tar, list(files), source)
                except (RefusedError, ValueError, TypeError, RecursionError) as error:
                    yield f"sample {key!r}", RefusedError(f"cannot be read: {error}")
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it ends too early")
    except (tarfile.TarError, EOFError) as error:
        raise RefusedError(f"not a whole tar archive: {error}") from None


def _sample_key(member: tarfile.TarInfo) -> str:
    path = PurePosixPath(member.name)
    return str(path.with_name(path.name.partition(".")[0]))


def _sample(tar: Any, members: list[tarfile.TarInfo], source: Source) -> dict[str, Any]:
    described, entry, images = {}, {}, []
    for member in members:
        check_file_size(member.size)
        suffix, data = PurePosixPath(member.name).suffix.lower(), tar.extractfile(member).read()
        if suffix in SUFFIXES:
            images.append(Embedded(member.name, data))
        elif suffix == ".json":
            described = json.loads(data)
        elif suffix == ".txt":
            entry["captions"] = _captions(data.decode("utf-8-sig").splitlines())
        elif suffix == ".cls":
            entry["label"] = data.decode("utf-8-sig")
        else:
            source.notes[f"Files that end in {suffix!r} were left out"] += 1
    return {**described, **entry, "images": images}
