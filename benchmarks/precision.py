"""What features in bf16 cost downstream: python benchmarks/precision.py PROJECT

PROJECT is that of flickr8k.py. One model is scored on the test photos twice: from its float32
bundle, and from the features that extraction gives. Two trainings would differ more by chance.
On a CPU without bf16, each product is rounded as that hardware would: its inputs and its result.
"""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from building import newest_versions
from measuring import DEVICE, WHERE
from results import record
from serving_peer import Eager
from torch.utils._python_dispatch import TorchDispatchMode

from vlops import api
from vlops.data.shards import ImageStore
from vlops.evaluation.scores import for_task
from vlops.export.graphs import ImageGraph
from vlops.modeling.model import load_model
from vlops.serving.runtime import Runtime
from vlops.tasks import TASKS
from vlops.training.device import uses_bf16
from vlops.training.features import Encoder


class ProductsInFloat32(TorchDispatchMode):
    """Torch's own stand-in for bf16 hardware is five times slower than this."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is not torch.ops.aten.linear.default or args[0].dtype != torch.bfloat16:
            return operation(*args, **kwargs or {})
        return operation(*(one if one is None else one.float() for one in args)).bfloat16()


def in_bf16(encoder: Encoder, pixels: torch.Tensor) -> torch.Tensor:
    products = nullcontext() if uses_bf16(DEVICE) else ProductsInFloat32()
    with patch("vlops.training.device.uses_bf16", return_value=True), products:
        return torch.tensor(encoder.encode_pixels(pixels.numpy())).float()


def main(folder: Path) -> None:
    project, task = api.Project(folder), TASKS["retrieval"]
    version = newest_versions(project, "flickr")["float32"]
    runtime = Runtime(project.store.fetch(version.bundle_key))
    model = load_model(project.store.fetch(version.checkpoint_key), folder)
    encoder = Encoder.of(project, model.description.architecture, model.description.revisions)
    graph, sessions = ImageGraph(model, [task.head], folder), runtime.graphs._sessions
    graph.frozen.forward = partial(in_bf16, encoder)
    sessions["image"], runtime.graphs._one_core = Eager(graph), None

    graphs, encode = for_task(runtime, task.name, ImageStore(project))
    records = task.select(api.open_dataset(project, "flickr8k").records("test"))
    scores = list(task.score(graphs, records, encode))
    for metric in task.headline_metrics:
        ours = 100 * fmean(score.value for score in scores if score.metric == metric)
        exact = 100 * version.scores[task.name][metric]
        record(
            f"Features in bf16, {metric}{WHERE}",
            ours=ours,
            peer=exact,
            unit="%",
            ratio=ours / exact,
            target="at most half a point lower",
            command="python benchmarks/precision.py PROJECT",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
