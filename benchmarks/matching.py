"""How much of a step matching and its losses take: python benchmarks/matching.py PROJECT MODEL

PROJECT is one that mdetr.py or unit.py has filled, and MODEL is `mdetr` or `unit`.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from results import record

from vlops import api
from vlops.modeling.model import load_model
from vlops.modeling.objectives import finding
from vlops.modeling.reading import Lesson, Reading
from vlops.tasks import TASKS
from vlops.training.batches import Examples
from vlops.training.feature_store import Features
from vlops.training.features import Encoder

LESSONS = {"mdetr": ("grounding", "phrases"), "unit": ("detection", "coco")}
LOSSES = ("match", "box_loss", "name_loss", "alignment_loss")
STEPS, BATCH = 5, 16


def cut_off(value):
    return value.detach().requires_grad_() if getattr(value, "requires_grad", False) else value


def main(folder: Path, name: str) -> None:
    project, task = api.Project(folder), TASKS[LESSONS[name][0]]
    model = load_model(folder / "runs" / name / "finetune/checkpoint", folder).train()
    encoder = Encoder.of(project, model.description.architecture, model.description.revisions)
    records = api.open_dataset(project, LESSONS[name][1]).records("train")[: 2 * STEPS * BATCH]
    examples = Examples(task, records, model, Features(project, encoder.key), project.state)
    seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[part] += time.perf_counter() - started

    def timed_alone(function: Callable, *args: object) -> object:
        """Forward and backward, on inputs that are cut off from the heads."""
        with timing("losses"):
            result = function(*map(cut_off, args))
            if (loss := result[0] if isinstance(result, tuple) else result).requires_grad:
                loss.backward()
        return function(*args)

    for step in range(STEPS):
        lesson = Lesson(examples.batch(range(step * BATCH, (step + 1) * BATCH)), {})
        reading, head = Reading(model.network.for_head(task.head), lesson), model.heads[task.head]
        with timing("network"):
            fused = reading.clean.fused
        queries, words = map(cut_off, (fused.queries, fused.texts.states))
        texts = replace(fused.texts, states=words)
        reading.clean.fused = replace(fused, queries=queries, texts=texts)
        with timing("heads and losses"):
            head.loss(reading).loss.backward()
        with timing("network"):
            fused.queries.backward(queries.grad)
        timers = {one: partial(timed_alone, getattr(finding, one)) for one in LOSSES}
        with patch.multiple(finding, **timers):
            head.loss(reading)
    whole = seconds["network"] + seconds["heads and losses"]
    record(
        f"Matching and losses in a step of {name}",
        ours=100 * seconds["losses"] / whole,
        peer=None,
        unit="% of the forward and backward passes",
        ratio=0.1 * whole / seconds["losses"],
        target="under 10",
        command=f"python benchmarks/matching.py PROJECT {name}",
        with_heads=100 * seconds["heads and losses"] / whole,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
