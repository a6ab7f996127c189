"""Every state that a killed command could leave on the disk."""

import os
import random
import threading
from contextlib import ExitStack
from unittest.mock import patch

from audit.histories import copy_of
from fsspec.implementations.local import LocalFileSystem

WRITES = [(os, "rename"), (os, "replace"), (os, "unlink"), (os, "remove")]
WRITES += [(LocalFileSystem, "put_file"), (LocalFileSystem, "pipe_file")]


def crashed_copies(project, command, folder, count):
    """Run the command, and return some copies of the project from just before one of its writes."""
    copies, seen, lock = [], set(), threading.Lock()

    def copying(write):
        def copy_then_write(*args, **options):
            with lock:
                files = (f for f in project.root.rglob("*") if "tmp" not in f.parent.name)
                if (state := frozenset(files)) not in seen:
                    seen.add(state)
                    copies.append(copy_of(project, folder / f"crash-{len(copies)}"))
            return write(*args, **options)

        return copy_then_write

    with ExitStack() as patches:
        for owner, name in WRITES:
            patches.enter_context(patch.object(owner, name, copying(getattr(owner, name))))
        command(project)
    assert len(copies) >= count
    return random.Random(0).sample(copies, count) if count else copies
