"""Bulk files under DVC: git holds a `.dvc` pointer, and DVC's cache and remote the bytes.

This works on DVC's object stores and not through `dvc add` and `dvc pull`, which take the
project's lock and so cannot run inside a stage.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlops.core.errors import VlopsError
from vlops.core.files import atomic
from vlops.core.project import Project
from vlops.core.settings import read_yaml


def pointer(file: Path) -> Path:
    return file.with_name(f"{file.name}.dvc")


def tracked_md5(file: Path) -> str:
    """The name of the file's object in DVC's cache and on its remote."""
    return str(read_yaml(pointer(file))["outs"][0]["md5"])


def track(project: Project, files: Sequence[Path]) -> None:
    """Put files in DVC's cache and on its remote, and then write a pointer beside each."""
    with _object_stores(project) as (cache, remote):
        for file in files:
            md5, size = _md5(file), file.stat().st_size
            _link(file, Path(cache.oid_to_path(md5)))
            remote.add(str(file), cache.fs, md5, check_exists=False)
            if remote.fs.size(remote.oid_to_path(md5)) != size:
                raise VlopsError(f"{file.name} did not reach the DVC remote whole. Try again.")
            pointer(file).write_text(
                f"outs:\n- md5: '{md5}'\n  size: {size}\n  hash: md5\n  path: {file.name}\n"
            )


def install(project: Project, homes: dict[Path, Path]) -> None:
    """Track files, and only then move each, in their order, to its folder with its pointer."""
    track(project, list(homes))
    for file, home in homes.items():
        home.mkdir(parents=True, exist_ok=True)
        for part in (file, pointer(file)):
            shutil.move(part, home / part.name)


def fetch(project: Project, files: Sequence[Path]) -> None:
    """Bring back those of the files that are missing, from DVC's cache or else its remote."""
    if not (missing := [file for file in files if not file.exists()]):
        return
    with _object_stores(project) as (cache, remote):
        for file in missing:
            md5 = tracked_md5(file)
            cached, address = Path(cache.oid_to_path(md5)), remote.oid_to_path(md5)
            if not cached.exists():
                if not remote.fs.exists(address):
                    raise VlopsError(
                        f"{file} is neither here nor on the DVC remote. "
                        "Check that `dvc remote default` names the remote that it was stored on."
                    )
                with atomic(cached) as draft:
                    remote.fs.get_file(address, str(draft))
                    if _md5(draft) != md5:
                        raise VlopsError(f"{address} is damaged. Restore it from a backup.")
            _link(cached, file)


@contextmanager
def _object_stores(project: Project) -> Iterator[tuple[Any, Any]]:
    from dvc.config import NoRemoteError
    from dvc.repo import Repo

    try:
        with Repo(str(project.root)) as repo:
            yield repo.cache.local, repo.cloud.get_remote_odb()
    except NoRemoteError:
        raise VlopsError(
            "The project has no DVC remote. Add one: `dvc remote add --default NAME URL`."
        ) from None
    except VlopsError:
        raise
    except Exception as error:  # Each kind of remote has errors of its own.
        raise VlopsError(
            f"DVC's cache or remote failed: {error}. Check `dvc remote list`, its credentials "
            "and the free space, and run the command again."
        ) from error


def _link(source: Path, target: Path) -> None:
    """These files never change, so the cache and the workspace can share one read-only copy."""
    with atomic(target) as draft:
        try:
            os.link(source, draft)
        except OSError:  # The cache is on another disk.
            shutil.copyfile(source, draft)
        draft.chmod(0o444)


def _md5(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
