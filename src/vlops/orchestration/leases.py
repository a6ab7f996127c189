"""A job notes on the remote that it has begun, so that `vlops gc` spares what it uses.

The note goes when the job registers its version. That of a job which stopped sooner lasts a week,
in which the job can be resumed.
"""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

from vlops.core.files import digest_of, write_json
from vlops.core.project import Project
from vlops.core.store import UPLOADED
from vlops.orchestration.plans import Plan

LIFE = timedelta(days=7)


def take_lease(project: Project, model: str, register: Plan) -> None:
    started = datetime.now(UTC).isoformat(timespec="seconds")
    with project.store.writing(_key(model, register)) as draft:
        write_json(draft, {"model": model, "parent": register["parent"], "started": started})


def end_lease(project: Project, model: str, register: Plan) -> None:
    project.store.remove(_key(model, register))


def unfinished_jobs(project: Project) -> list[dict[str, Any]]:
    """Each one's `model`, `parent`, and when it `started`."""
    remote, address = project.store.remote("jobs")
    # Only the remote's count, since another machine may have renewed or ended one.
    marks = remote.glob(f"{address}/*{UPLOADED}")
    jobs = [json.loads(remote.cat_file(mark.removesuffix(UPLOADED))) for mark in marks]
    return [
        job for job in jobs if datetime.fromisoformat(job["started"]) > datetime.now(UTC) - LIFE
    ]


def _key(model: str, register: Plan) -> str:
    return f"jobs/{model}-{digest_of(register)[:16]}.json"
