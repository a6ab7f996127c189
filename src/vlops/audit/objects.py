"""Reading every stored byte, here and on the remote, against its digest."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dvc.stage.cache import _get_cache_hash

from vlops.audit.places import Place, current_outputs, with_contents
from vlops.core.errors import UsageError
from vlops.core.files import digest_of
from vlops.core.progress import progress
from vlops.core.project import Project
from vlops.core.settings import parse_yaml
from vlops.core.store import UPLOADED
from vlops.data.sharing import NEWEST
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import freed_keys, list_versions
from vlops.orchestration.registration import OWNER
from vlops.serving.bundle import MANIFEST

# These come and go while jobs run.
PASSING = ("jobs/", "resume/", "runs/")
REFETCH = "It has been altered. Delete it, and it will be fetched or computed again."
RESTORE = "Restore it from a clone's copy or a backup."


@dataclass(frozen=True)
class Problem:
    what: str
    # What is wrong, and what to do.
    fault: str


# A problem, or the name of something that is absent and does no harm by it.
Finding = Problem | str


def check_objects(project: Project, local: Place, remote: Place) -> Iterator[Finding]:
    """DVC's objects, each of which is named by its MD5, and the checkout's files from them."""
    cached, pushed = local.objects(), remote.objects()
    with progress("Reading DVC's objects", len(cached) + len(pushed)) as advance:
        for place, names in ((local, cached), (remote, pushed)):
            for name in (name for name in names if not name.endswith(".tmp")):
                if place.digest(path := place.object_path(name), "md5") != name[:32]:
                    yield _altered(path, place is local)
                advance()
            for path in place.stage_results():
                if not _is_sound_result(place, path):
                    yield Problem(path, REFETCH)
    for path, name in with_contents((local, remote), current_outputs(project)).items():
        is_data = Path(path).is_relative_to(project.root / "datasets")
        if is_data and name not in pushed:
            yield Problem(remote.object_path(name), f"It is missing, and is {path}. {RESTORE}")
        if name not in cached:
            yield local.object_path(name)
        if not Path(path).exists():
            yield path
        elif Path(path).is_file() and local.digest(path, "md5") != name:
            yield Problem(path, REFETCH)


def check_store(ledger: Ledger, local: Place, remote: Place) -> Iterator[Finding]:
    """The store's files against the marks of their uploads, and those against the ledger."""
    here, there = local.sizes(local.store), remote.sizes(remote.store)
    marks: dict[str, dict[str, str]] = {}
    for name in (name for name in there if name.endswith(UPLOADED)):
        try:
            digests = json.loads(remote.fs.cat_file(f"{remote.store}/{name}"))
            marks[name.removesuffix(UPLOADED)] = dict(digests)
        except ValueError, TypeError:
            yield _altered(f"{remote.store}/{name}", False)
    expected = {key + part: one for key, parts in marks.items() for part, one in parts.items()}
    with progress("Reading the store", len(expected)) as advance:
        for name, digest in expected.items():
            if name not in there:
                yield Problem(f"{remote.store}/{name}", f"It is missing. {RESTORE}")
            elif remote.digest(f"{remote.store}/{name}", "sha256") != digest:
                yield _altered(f"{remote.store}/{name}", False)
            yield from _check_copy(local, name, digest, name in here, marks)
            advance()

    freed = freed_keys(ledger)
    excused = (*PASSING, *freed, OWNER)
    for place, names in ((local, here), (remote, there)):
        for name in sorted(names.keys() - expected.keys()):
            if not name.endswith(UPLOADED) and not name.startswith(excused):
                fault = "No finished upload accounts for it. If it is not needed, delete it."
                yield Problem(f"{place.store}/{name}", fault)
    yield from _check_recorded(ledger, remote, marks, freed)


def _check_copy(
    local: Place, name: str, digest: str, exists: bool, marks: dict[str, dict[str, str]]
) -> Iterator[Finding]:
    path = f"{local.store}/{name}"
    if exists:
        # Another machine may have written one of these again since it was fetched.
        if not name.startswith((*PASSING, NEWEST)) and local.digest(path, "sha256") != digest:
            yield _altered(path, True)
        return
    # A key is fetched whole or not at all.
    keys = (Path(local.store, folder) for folder in Path(name).parents if str(folder) in marks)
    if folder := next((key for key in keys if key.exists()), None):
        yield Problem(path, f"It is missing. Delete {folder}, and it will be fetched again.")
    else:
        yield path


def _check_recorded(
    ledger: Ledger, remote: Place, marks: dict[str, dict[str, str]], freed: set[str]
) -> Iterator[Problem]:
    """A mark could be forged along with its files, but the ledger's digests cannot."""
    needs: dict[str, tuple[str, str | None]] = {}
    for version in list_versions(ledger):
        needs[version.bundle_key] = version.ref, version.bundle
        needs[version.checkpoint_key] = version.ref, version.checkpoint
    for entry in ledger.entries("gate"):
        key = f"gates/{Path(entry.body['report']).name}"
        needs[key] = f"entry {entry.number}", entry.body.get("report_digest")
    for entry in ledger.entries("receipt"):
        needs[entry.body["key"]] = f"entry {entry.number}", entry.body["digest"]
    for key, (owner, digest) in needs.items():
        if key not in marks and key not in freed:
            yield Problem(
                f"{remote.store}/{key}", f"It is missing, and {owner} names it. {RESTORE}"
            )
        elif key in marks and digest not in (None, _digest(remote, key, marks[key])):
            yield Problem(f"{remote.store}/{key}", f"It is not what {owner} names. {RESTORE}")


def _digest(remote: Place, key: str, mark: dict[str, str]) -> str:
    """The digest that the ledger would have for the files that a mark lists."""
    files = {part.removeprefix("/"): digest for part, digest in mark.items()}
    if key.startswith("checkpoints/"):
        return digest_of(files)
    if not key.startswith("bundles/"):
        return files.get("", "")
    try:
        listed = json.loads(remote.fs.cat_file(f"{remote.store}/{key}/{MANIFEST}"))["files"]
    except FileNotFoundError, ValueError, KeyError:
        return ""
    return files[MANIFEST] if files == listed | {MANIFEST: files.get(MANIFEST)} else ""


def _is_sound_result(place: Place, path: str) -> bool:
    try:
        return bool(_get_cache_hash(parse_yaml(place.fs.cat_file(path), path)) == Path(path).name)
    except UsageError, AttributeError:
        return False


def _altered(path: str, is_local: bool) -> Problem:
    return Problem(path, REFETCH if is_local else f"It has been altered. {RESTORE}")
