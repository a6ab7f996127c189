"""Finding a stage's result in the remote's run cache from digests alone, and putting one there.

`dvc repro --pull` would download the whole run cache, and the stage's inputs and outputs too.
`dvc push` takes a folder's listing as proof of its files, and so never restores a lost one.
"""

from pathlib import Path
from typing import Any

from dvc.repo import Repo
from dvc.stage import Stage
from dvc.stage.cache import _get_cache_hash
from dvc.stage.serialize import to_single_stage_lockfile
from dvc_data.hashfile import load
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.meta import Meta
from dvc_data.hashfile.tree import Tree

from vlops.core.settings import parse_yaml


def find_result(repo: Repo, name: str) -> dict[str, Any] | None:
    """The stage's entry for dvc.lock, if the remote has all its outputs for these inputs.

    The stages before it must be in dvc.lock.
    """
    stage, remote = repo.stage.get_target(name), repo.cloud.get_remote()
    if stage.always_changed:
        return None
    key = _cache_key(repo, stage, remote.odb)
    folder = f"{remote.path}/runs/{key[:2]}/{key}"
    for address in sorted(remote.fs.find(folder)) if remote.fs.exists(folder) else ():
        entry = parse_yaml(remote.fs.cat_file(address), address)
        if entry and all(_is_whole(remote.odb, out["md5"]) for out in entry["outs"]):
            return dict(entry)
    return None


def push_result(repo: Repo, name: str) -> None:
    """The entry goes last, so that another run never finds it without its outputs."""
    cache, remote = repo.cache.local, repo.cloud.get_remote_odb()
    for out in (out for out in repo.stage.get_target(name).outs if out.use_cache):
        for md5 in (*_files_in(cache, out.hash_info.value), out.hash_info.value):
            remote.add(cache.oid_to_path(md5), cache.fs, md5)
    repo.stage_cache.push(None)


def _cache_key(repo: Repo, stage: Stage, objects: Any) -> str:
    for dep in stage.deps:
        path = Path(dep.fs_path)
        if out := next((o for o in repo.index.outs if path.is_relative_to(o.fs_path)), None):
            found: Any = load(objects, out.hash_info)
            if inside := path.relative_to(out.fs_path).parts:
                found = found.get_obj(objects, inside)
            dep.hash_info, dep.meta = found.hash_info if found else HashInfo(), Meta()
        else:
            dep.save()
    return str(_get_cache_hash(to_single_stage_lockfile(stage), key=True))


def _is_whole(objects: Any, md5: str) -> bool:
    return objects.exists(md5) and all(map(objects.exists, _files_in(objects, md5)))


def _files_in(objects: Any, md5: str) -> list[str]:
    """The digests of a folder's files. For a file, there are none."""
    found = load(objects, HashInfo("md5", md5))
    return [file.value for _, _, file in found] if isinstance(found, Tree) else []
