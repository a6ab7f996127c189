"""Some of a project's small text files, kept in the store as one object."""

import json
from collections.abc import Iterable, Mapping

from vlops.core.errors import VlopsError
from vlops.core.files import read_json
from vlops.core.project import Project

FORMAT = 1


def text_files(project: Project, patterns: Iterable[str]) -> dict[str, str]:
    """The matching files by relative path. Line ends are kept, since digests cover them."""
    paths = sorted(path for pattern in patterns for path in project.root.glob(pattern))
    return {path.relative_to(project.root).as_posix(): path.read_bytes().decode() for path in paths}


def pack(project: Project, key: str, files: Mapping[str, str]) -> None:
    with project.store.writing(key) as draft:
        draft.write_text(json.dumps({"format": FORMAT, "files": files}))


def unpack(project: Project, key: str) -> None:
    """Write the files into the project."""
    packed = read_json(project.store.fetch(key))
    if packed["format"] > FORMAT:
        raise VlopsError(f"{key} was stored by a newer vlops. Upgrade vlops in the tasks' image.")
    for name, text in packed["files"].items():
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        (project.root / name).write_bytes(text.encode())
