"""What can be indexed: a dataset, or a folder of photos.

A dataset's key is its name, so that one version replaces another. A folder's key has a slash.
"""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vlops.core.errors import RefusedError, UsageError, unknown
from vlops.core.images import check_file_size
from vlops.core.project import Project
from vlops.data.datasets import dataset_names, open_dataset
from vlops.data.paths import SUFFIXES
from vlops.data.shards import ImageStore
from vlops.data.values import printable
from vlops.search.index import Place
from vlops.tasks.retrieval import Retrieval

# Hidden files, and what macOS, Windows and Synology leave among photos.
CLUTTER = (".", "__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir")


@dataclass(frozen=True)
class Listing:
    source: str
    # The dataset's NAME@N, or the folder's key.
    ref: str
    places: set[Place] = field(default_factory=set)
    # Why each file cannot be indexed, and the files whose names are not those of images.
    skipped: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)


class Reader:
    """Reads and names the images at places. `refs` has each source's version."""

    def __init__(self, project: Project, refs: Mapping[str, str]) -> None:
        self._root, self._refs, self._store = project.root, refs, ImageStore(project)

    def read(self, place: Place) -> bytes:
        if not is_folder(place.source):
            return self._store.read(place.image)
        file = Path(self.name(place))
        try:
            if not stat.S_ISREG((status := file.stat()).st_mode):
                raise RefusedError("not a regular file")
            check_file_size(status.st_size)
            return file.read_bytes()
        except OSError as error:
            raise RefusedError(error.strerror) from None

    def name(self, place: Place) -> str:
        if is_folder(place.source):
            return str(self._root / place.source / place.image)
        return f"{self._refs[place.source]}/{place.record}"

    def names(self, places: Iterable[Place]) -> dict[str, list[str]]:
        """The `files` and the `records` that the places are."""
        names: dict[str, list[str]] = {"files": [], "records": []}
        for name, source in {self.name(place): place.source for place in places}.items():
            names["files" if is_folder(source) else "records"].append(name)
        return names

    def imported_names(self, images: Iterable[str]) -> dict[str, str]:
        """By digest, what the files of datasets' images were called."""
        if not (images := list(images)):
            return {}
        facts = self._store.facts_of(images).select(["sha256", "name"])
        return {row["sha256"]: row["name"] for row in facts.to_pylist()}


def is_folder(source: str) -> bool:
    return "/" in source


def source_name(project: Project, ref: str) -> str:
    return str(project.root / ref) if is_folder(ref) else ref


def folder_key(project: Project, folder: Path | str) -> str:
    """One inside the project is known from there, so that the project can be moved."""
    path, root = Path(folder).resolve(), project.root.resolve()
    return f"./{path.relative_to(root)}" if path.is_relative_to(root) else str(path)


def list_source(project: Project, data: Path | str) -> Listing:
    """A `Path` is always a folder."""
    names, name = dataset_names(project), str(data).partition("@")[0]
    is_dataset = isinstance(data, str) and name in names and not is_folder(data)
    if data and Path(data).is_dir():
        if is_dataset:
            raise ambiguous(data, open_dataset(project, name).ref)
        listing = _list_folder(project, Path(data))
    elif is_dataset:
        listing = _list_dataset(project, str(data))
    elif Path(data).is_file() or isinstance(data, Path) or is_folder(data):
        raise UsageError(f"{data} is not a folder. Give a folder of photos, or a dataset's name.")
    else:
        raise unknown("dataset or folder", name, names)
    # A disk that is not mounted looks empty, and must not cost its index.
    if not listing.places:
        raise RefusedError(
            f"{data} has no JPEG, PNG, WebP, TIFF, HEIC, GIF or BMP images, so nothing was "
            "changed. To take it out of an index, add --remove."
        )
    return listing


def ambiguous(data: Path | str, ref: str) -> UsageError:
    return UsageError(
        f"{data} is both a dataset and a folder. "
        f"Write {ref} for the dataset, or ./{data} for the folder."
    )


def _list_dataset(project: Project, ref: str) -> Listing:
    dataset, task = open_dataset(project, ref), Retrieval()
    places = {
        Place(dataset.name, image, "", record.id, next(iter(task.texts([record])), None))
        for record in dataset.stream("id", "caption")
        for image in record.images
    }
    return Listing(dataset.name, dataset.ref, places)


def _list_folder(project: Project, folder: Path) -> Listing:
    source = folder_key(project, folder)
    listing, root = Listing(source, source), project.root / source
    for file in _walk(root, listing.skipped):
        name = printable(file)
        if file.suffix.lower() not in SUFFIXES:
            listing.ignored.append(name)
        elif name != str(file):
            listing.skipped[name] = "its name is not UTF-8"
        else:
            try:
                status = file.stat()
            except OSError as error:
                listing.skipped[name] = str(error.strerror)
                continue
            # Tools that keep a file's modification time cannot keep its ctime.
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            listing.places.add(Place(source, file.relative_to(root).as_posix(), stamp))
    return listing


def _walk(root: Path, skipped: dict[str, str]) -> Iterator[Path]:
    """Links to folders elsewhere are followed, once each, unless they lead above the root."""

    def skip(error: OSError) -> None:
        skipped[printable(error.filename)] = str(error.strerror)

    def shown(names: list[str]) -> list[str]:
        return sorted(name for name in names if not name.lower().startswith(CLUTTER))

    real = root.resolve()
    seen = {real, *real.parents}
    for parent, folders, files in os.walk(root, onerror=skip, followlinks=True):
        for name in shown(folders):
            target = (folder := Path(parent, name)).resolve()
            if target in seen or (folder.is_symlink() and target.is_relative_to(real)):
                folders.remove(name)
            else:
                seen.add(target)
        folders[:] = shown(folders)
        yield from (Path(parent, name) for name in shown(files))
