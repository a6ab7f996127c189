"""Running the stages of dvc.yaml on this machine, with DVC."""

import logging
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from functools import partial
from typing import Any
from unittest.mock import patch

import psutil
from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.stage import Stage
from dvc.stage.exceptions import StageCmdFailedError
from dvc.stage.run import cmd_run

from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.core.project import Project
from vlops.orchestration.stages import run_stage

ERRORS = {error.exit_code: error for error in (UsageError, RefusedError)}
KILLED = "It was killed, which often means too little memory. Try a smaller batch_size."
# These run every time, and take less than a process takes to start, so they run in this one.
BRIEF = re.compile(r"vlops stage (plan|register) (\S+)")


@contextmanager
def dvc_repo(project: Project) -> Iterator[Repo]:
    """The project as DVC sees it. DVC's errors become ours, and its chatter is kept off stdout."""
    for name in ("dvc", "dvc_data"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with chdir(project.root), redirect_stdout(sys.stderr), Repo() as repo:
            yield repo
    except DvcException as error:
        cause = error.__cause__
        if isinstance(cause, VlopsError | OSError):
            kind = type(cause) if isinstance(cause, VlopsError) else VlopsError
            raise kind(f"The pipeline stopped: {error}. {cause}") from None
        if isinstance(cause, StageCmdFailedError):
            code = int(str(cause).split()[-1])
            reason = KILLED if code in (-9, 137) else "The reason is above."
            raise ERRORS.get(code, VlopsError)(f"The pipeline stopped: {error}. {reason}") from None
        raise VlopsError(f"DVC: {error}" + (f": {cause}" if cause else "")) from None


def stage_graph(project: Project) -> dict[str, list[str]]:
    """Each stage, as STAGE@MODEL, and the stages whose outputs it reads. Parents come first."""
    from networkx import lexicographical_topological_sort

    with dvc_repo(project) as repo:
        graph = repo.index.graph
        ordered = lexicographical_topological_sort(graph.reverse(), key=lambda s: s.addressing)
        return {
            stage.name: sorted(parent.name for parent in graph.successors(stage) if parent.cmd)
            for stage in ordered
            if stage.cmd
        }


def keep_freed_memory() -> None:
    """In the processes started from now on. glibc would fault in each large tensor anew."""
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**30))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))


def reproduce(project: Project, stages: Sequence[str], **options: Any) -> None:
    """`dvc repro`. Results that DVC's run cache holds are restored, not computed again."""
    # dvc.yaml calls `vlops`, which must be this one even if its environment is not activated.
    scripts = sysconfig.get_path("scripts")
    if not os.environ["PATH"].startswith(scripts + os.pathsep):
        os.environ["PATH"] = scripts + os.pathsep + os.environ["PATH"]
    keep_freed_memory()
    others = set(psutil.Process().children())
    try:
        with (
            dvc_repo(project) as repo,
            patch("dvc.stage.run.cmd_run", partial(_run_command, project)),
        ):
            repo.reproduce(list(stages), **options)
    finally:
        # DVC would leave its stage running when this process is told to stop.
        for stage in set(psutil.Process().children()) - others:
            stage.terminate()
            stage.wait()


def _run_command(project: Project, stage: Stage, **options: Any) -> None:
    if brief := BRIEF.fullmatch(str(stage.cmd)):
        run_stage(project, *brief.groups())
    else:
        cmd_run(stage, **options)
