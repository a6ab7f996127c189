"""The two places where a project's bytes lie: this machine, and the DVC remote."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from vlops.core.files import PARTIAL_PREFIX
from vlops.core.project import Project
from vlops.core.store import UPLOADED
from vlops.orchestration.local import dvc_repo

DISK = fsspec.filesystem("file")


@dataclass(frozen=True)
class Place:
    fs: fsspec.AbstractFileSystem
    # The folders of DVC's cache or remote, and of the store.
    dvc: str
    store: str

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file below a folder, by its path from there. Drafts are left out."""
        self.fs.invalidate_cache()
        found = self.fs.find(folder, detail=True)
        sizes = {path.removeprefix(f"{folder}/"): facts["size"] for path, facts in found.items()}
        return {name: size for name, size in sizes.items() if PARTIAL_PREFIX not in name}

    def keys(self, prefix: str, depth: int) -> set[str]:
        """The store's keys of `depth` parts, even those that were not uploaded or removed whole."""
        paths = (f"{prefix}/{name}".split("/") for name in self.sizes(f"{self.store}/{prefix}"))
        return {"/".join(parts[:depth]).removesuffix(UPLOADED) for parts in paths}

    def objects(self) -> dict[str, int]:
        """The size of each of DVC's objects, by its name."""
        sizes = self.sizes(f"{self.dvc}/files/md5")
        return {path.replace("/", "", 1): size for path, size in sizes.items()}

    def object_path(self, name: str) -> str:
        return f"{self.dvc}/files/md5/{name[:2]}/{name[2:]}"

    def stage_results(self) -> list[str]:
        """The paths of the entries in DVC's run cache."""
        return [f"{self.dvc}/runs/{name}" for name in self.sizes(f"{self.dvc}/runs")]

    def digest(self, path: str, algorithm: str) -> str:
        digest = hashlib.new(algorithm, usedforsecurity=False)
        with self.fs.open(path, "rb") as file:
            while block := file.read(2**23):
                digest.update(block)
        return digest.hexdigest()

    def remove(self, path: str) -> None:
        if self.fs.exists(path):
            self.fs.rm(path, recursive=True)


def find_places(project: Project) -> tuple[Place, Place]:
    """This machine, and the remote."""
    remote, address = project.store.remote("")
    with dvc_repo(project) as repo:
        cache = str(repo.cache.local_cache_dir)
    return (
        Place(DISK, cache, str(project.store.folder)),
        Place(remote, address.removesuffix("/store/"), address.removesuffix("/")),
    )


def current_outputs(project: Project) -> list[dict[str, str]]:
    """The `path` and `md5` of all that dvc.lock and the `.dvc` pointers name."""
    with dvc_repo(project) as repo:
        outs = (out for out in repo.index.outs if out.hash_info and out.use_cache)
        return [{"path": out.fs_path, "md5": out.hash_info.value} for out in outs]


def with_contents(places: Sequence[Place], outputs: Iterable[Any]) -> dict[str, str]:
    """By path, the object of each of DVC's outputs. A folder's files come before the folder."""
    objects: dict[str, str] = {}
    for output in outputs:
        path, name = output["path"], output["md5"]
        for place in places if name.endswith(".dir") else ():
            listing = place.object_path(name)
            if place.fs.exists(listing) and f"{place.digest(listing, 'md5')}.dir" == name:
                files = json.loads(place.fs.cat_file(listing))
                objects |= {f"{path}/{file['relpath']}": file["md5"] for file in files}
                break
        objects[path] = name
    return objects


def drafts(*folders: Path | str) -> list[Path]:
    """What writes that never finished have left below the folders."""
    return [draft for folder in folders for draft in Path(folder).rglob(f"{PARTIAL_PREFIX}*")]
