"""Each task's fields, decoding and metrics."""

from vlops.tasks.base import Task
from vlops.tasks.retrieval import Retrieval
from vlops.tasks.vqa import Vqa

TASKS: dict[str, Task] = {task.name: task for task in (Retrieval(), Vqa())}
