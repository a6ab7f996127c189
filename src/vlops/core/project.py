"""A project folder, and where things lie in it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from vlops.core.errors import UsageError
from vlops.core.store import Store

# The files that `vlops init` hands out.
TEMPLATE = Path(__file__).parents[1] / "template"

# Where a project's stages can run.
Runner = Literal["local", "kfp-local", "kubeflow"]


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find(cls, start: Path | str = ".") -> Self:
        """The project that holds `start`."""
        start = Path(start).resolve()
        for folder in (start, *start.parents):
            if (folder / "params.yaml").is_file() and (folder / ".dvc").is_dir():
                return cls(folder)
        raise UsageError(
            f"{start} is not in a vlops project. Make one with `vlops init DIR`, "
            "or name one with `vlops -C DIR`."
        )

    @property
    def state(self) -> Path:
        """What git and DVC do not track: the ledger, keys, logs and the store."""
        return self.root / ".vlops"

    @cached_property
    def store(self) -> Store:
        return Store(self.root, self.state / "store")
