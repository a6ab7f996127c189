"""How much of a step matching and its losses take: python benchmarks/matching.py PROJECT MODEL

PROJECT is one that mdetr.py or unit.py has filled, and MODEL is `mdetr` or `unit`. The heads' own
layers are counted with the losses.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

from results import record

from vlops import api
from vlops.modeling.model import load_model
from vlops.modeling.reading import Lesson, Reading
from vlops.tasks import TASKS
from vlops.training.batches import Examples
from vlops.training.feature_store import Features
from vlops.training.features import Encoder

LESSONS = {"mdetr": ("grounding", "phrases"), "unit": ("detection", "coco")}
STEPS, BATCH = 5, 16


def main(folder: Path, name: str) -> None:
    project, task = api.Project(folder), TASKS[LESSONS[name][0]]
    model = load_model(folder / "runs" / name / "finetune/checkpoint", folder).train()
    encoder = Encoder.of(project, model.description.architecture, model.description.revisions)
    records = api.open_dataset(project, LESSONS[name][1]).records("train")[: 2 * STEPS * BATCH]
    examples = Examples(task, records, model, Features(project, encoder.key), project.state)
    network_seconds = loss_seconds = 0.0
    for step in range(STEPS):
        lesson = Lesson(examples.batch(range(step * BATCH, (step + 1) * BATCH)), {})
        reading = Reading(model.network.for_head(task.head), lesson)
        started = time.process_time()
        fused = reading.clean.fused
        queries, words = (
            one.detach().requires_grad_() for one in (fused.queries, fused.texts.states)
        )
        reading.clean.fused = replace(
            fused, queries=queries, texts=replace(fused.texts, states=words)
        )
        forward = time.process_time()
        model.heads[task.head].loss(reading).loss.backward()
        losses = time.process_time()
        fused.queries.backward(queries.grad)
        network_seconds += forward - started + time.process_time() - losses
        loss_seconds += losses - forward
    share = 100 * loss_seconds / (loss_seconds + network_seconds)
    record(
        f"Matching and losses in a step of {name}",
        ours=share,
        peer=None,
        unit="% of the forward and backward passes",
        ratio=10 / share,
        target="under 10",
        command=f"python benchmarks/matching.py PROJECT {name}",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
