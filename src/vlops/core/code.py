"""Which of vlops's own code can change which results.

A stage's cache key covers only its own parts, so that an upgrade does not retrain everything.
"""

import ast
from functools import cache
from pathlib import Path

from vlops.core.files import digest_of

PACKAGE = Path(__file__).parents[1]

PARTS = {
    "preprocessing": ("core/images.py", "core/preprocessing.py"),
    "contracts": ("data/contracts.py", "data/tables.py", "data/kinds.py", "data/changes.py"),
    "features": ("modeling/encoders/*.py", "training/features.py"),
    "training": ("modeling/**/*.py", "training/*.py", "tasks/*.py", "core/script.py"),
    "export": ("export/*.py",),
    "evaluation": ("evaluation/scores.py",),
    # All that a bundle needs in order to answer. It carries a copy.
    "serving": (
        "__init__.py",
        "core/__init__.py",
        "core/errors.py",
        "core/files.py",
        "core/images.py",
        "core/preprocessing.py",
        "core/records.py",
        "core/script.py",
        "core/settings.py",
        "serving/__init__.py",
        "serving/bundle.py",
        "serving/decoding.py",
        "serving/generating.py",
        "serving/graphs.py",
        "serving/sessions.py",
        "serving/runtime.py",
        "tasks/*.py",
    ),
}


def code_files(*parts: str) -> list[Path]:
    patterns = (pattern for part in parts for pattern in PARTS[part])
    return sorted({file for pattern in patterns for file in PACKAGE.glob(pattern)})


@cache
def code_digest(*parts: str) -> str:
    """For results that this process computes: it runs the code as it first found it."""
    return installed_digest(*parts)


def installed_digest(*parts: str) -> str:
    """Of the code that a new process would run. Comments and layout do not change it."""
    # The package's own __init__ changes with every release, and computes nothing.
    files = [file for file in code_files(*parts) if file.parent != PACKAGE]
    return _digest(*(file.read_bytes() for file in files))


@cache
def _digest(*sources: bytes) -> str:
    return digest_of([_plain(ast.parse(source)) for source in sources])


def _plain(node: object) -> object:
    """A syntax tree as plain values. `ast.dump` and `ast.unparse` differ between Pythons."""
    if isinstance(node, list):
        return list(map(_plain, node))
    if isinstance(node, ast.AST):
        return [type(node).__name__, {k: _plain(v) for k, v in ast.iter_fields(node) if v != []}]
    return repr(node)
