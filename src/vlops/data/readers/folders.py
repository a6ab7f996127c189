"""Labels that lie with their images: image folders and WebDataset shards."""

import json
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from vlops.core.errors import RefusedError
from vlops.core.images import check_file_size
from vlops.data.fields import SPLIT_NAMES
from vlops.data.paths import SUFFIXES, image_files
from vlops.data.readers.source import Embedded, Entry, Source


def image_folder(source: Source) -> Iterator[Entry]:
    """`[SPLIT/]LABEL/photo.jpg`, or `photo.jpg` with its captions in `photo.txt`."""
    for file in image_files(source.path):
        name = file.relative_to(source.path)
        folders = name.parts[:-1]
        splits = [folder for folder in folders if folder.lower() in SPLIT_NAMES]
        entry: dict[str, Any] = {"image": name.as_posix(), "split": next(iter(splits), None)}
        if (captions := file.with_suffix(".txt")).is_file():
            entry["captions"] = list(source.beside(captions).lines())
        elif labels := [folder for folder in folders if folder not in (*splits, "images")]:
            entry["label"] = labels[-1]
        yield name.as_posix(), entry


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
            entry["captions"] = data.decode("utf-8-sig").splitlines()
        elif suffix == ".cls":
            entry["label"] = data.decode("utf-8-sig")
        else:
            source.notes[f"Files that end in {suffix!r} were left out"] += 1
    return {**described, **entry, "images": images}
