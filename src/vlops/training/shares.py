"""What a process extracts, when tasks and their processes share the work.

With $VLOPS_SHARE at `2/4`, this task is the second of four.
"""

import os
from collections.abc import Iterable, Iterator, Set

from vlops.core.preprocessing import Wording
from vlops.core.project import Project
from vlops.data.shards import ImageStore
from vlops.training.feature_store import text_digest
from vlops.training.ranks import rank, world_size


def own_images(project: Project, images: Set[str]) -> set[str]:
    """Tasks take turns by shard, so that each shard is downloaded once."""
    task, tasks = _share()
    if tasks > 1:
        facts = ImageStore(project).facts_of(images)
        is_own = facts["shard"].to_numpy() % tasks == task
        images = set(facts["sha256"].filter(is_own).to_pylist())
    return set(sorted(images)[rank() :: world_size()])


def own_texts(texts: Iterable[Wording]) -> Iterator[Wording]:
    task, tasks = _share()
    own, count = task * world_size() + rank(), tasks * world_size()
    return (text for text in texts if int(text_digest(text), 16) % count == own)


def _share() -> tuple[int, int]:
    number, count = map(int, (os.environ.get("VLOPS_SHARE") or "1/1").split("/"))
    return number - 1, count
