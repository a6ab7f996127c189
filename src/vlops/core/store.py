"""The content-keyed store, for what must outlive a rerun: features, checkpoints and bundles.

A key is a relative path to a file or a folder. It is written once, here, and mirrored under
`store/` on the project's DVC remote, where `dvc gc` does not reach.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from vlops.core.errors import VlopsError
from vlops.core.files import PARTIAL_PREFIX, atomic, file_digest

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# Object stores cannot rename a folder, so an upload counts only once this mark follows it.
# It holds the digest of each file, by what the file's path adds to the key.
UPLOADED = ".uploaded"


class Store:
    def __init__(self, project_root: Path, folder: Path) -> None:
        self._project_root = project_root
        self.folder = folder

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """Yield a path at which to make the key's file or folder, then keep and upload it."""
        with atomic(self.folder / key) as draft:
            yield draft
        self.upload(key)

    def find(self, key: str) -> Path | None:
        """The key's local path, downloading it if need be. The remote is asked only then."""
        path = self.folder / key
        if not path.exists():
            remote, address = self.remote(key)
            if not remote.exists(address + UPLOADED):
                return None
            with atomic(path) as draft:
                remote.get(address, str(draft), recursive=remote.isdir(address))
        return path

    def fetch(self, key: str) -> Path:
        if path := self.find(key):
            return path
        raise VlopsError(
            f"{key} is neither in {self.folder} nor on the DVC remote. "
            "Check that `dvc remote default` names the remote that it was stored on, "
            "and in `vlops audit log` that it has not been freed."
        )

    def names(self, prefix: str) -> list[str]:
        """The last parts of the keys directly below `prefix`, here or on the remote."""
        remote, address = self.remote(prefix)
        marks = remote.glob(f"{address}/*{UPLOADED}")
        names = {PurePosixPath(mark).name.removesuffix(UPLOADED) for mark in marks}
        names.update(path.name for path in (self.folder / prefix).glob("*"))
        return sorted(name for name in names if not name.startswith(PARTIAL_PREFIX))

    def upload(self, key: str) -> None:
        """Copy the key to the remote, and confirm that it arrived."""
        remote, address = self.remote(key)
        digests = {}
        for target, file in _files(self.folder / key, address).items():
            remote.makedirs(str(PurePosixPath(target).parent), exist_ok=True)
            remote.put_file(str(file), target)
            digests[target.removeprefix(address)] = file_digest(file)
        remote.pipe_file(address + UPLOADED, json.dumps(digests).encode())
        if not self.is_uploaded(key, self.folder / key):
            raise VlopsError(f"{address} did not reach the DVC remote whole. Try again.")

    def is_uploaded(self, key: str, content: Path) -> bool:
        """Whether the remote really holds each file of `content` under the key, at full size."""
        remote, address = self.remote(key)
        return remote.exists(address + UPLOADED) and all(
            remote.exists(target) and remote.size(target) == file.stat().st_size
            for target, file in _files(content, address).items()
        )

    def remove(self, key: str) -> None:
        """Erase the key, and any keys below it, here and on the remote."""
        remote, address = self.remote(key)
        for target in (address + UPLOADED, address):
            if remote.exists(target):
                remote.rm(target, recursive=True)
        if (path := self.folder / key).exists():
            # It leaves its place at once, since half a folder would be taken for the whole.
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as trash:
                path.rename(Path(trash, path.name))

    def remote(self, key: str) -> tuple[AbstractFileSystem, str]:
        """The remote's file system, and the key's address on it."""
        filesystem, root = self._remote_root
        filesystem.invalidate_cache()
        return filesystem, f"{root}/store/{key}"

    @cached_property
    def _remote_root(self) -> tuple[AbstractFileSystem, str]:
        import fsspec
        from dvc.config import NoRemoteError
        from dvc.repo import Repo

        with Repo(str(self._project_root)) as repo:
            try:
                remote = repo.cloud.get_remote()
            except NoRemoteError:
                raise VlopsError(
                    "The project has no DVC remote. Add one: `dvc remote add --default NAME URL`."
                ) from None
        # DVC's own local file system implements only a part of fsspec.
        is_folder = remote.fs.protocol == "local"
        return fsspec.filesystem("file") if is_folder else remote.fs.fs, remote.path


def _files(path: Path, address: str) -> dict[str, Path]:
    """Each file at or below `path`, by its address on the remote."""
    if path.is_file():
        return {address: path}
    files = (file for file in path.rglob("*") if file.is_file())
    return {f"{address}/{file.relative_to(path).as_posix()}": file for file in files}
