"""The peer in serving.py: a checkpoint in eager PyTorch, with vlops's decoding and batching.

    python benchmarks/serving_peer.py PROJECT BUNDLE CHECKPOINT PRECISION

Each line of its input is a batch of requests, as the base64 of their parts, and gets a line of
results. PRECISION is float32 or bf16.
"""

import base64
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from vlops.export.bundle import graphs_of
from vlops.modeling.model import load_model
from vlops.modeling.writing import Writing
from vlops.serving.bundle import Manifest
from vlops.serving.runtime import Request, Runtime
from vlops.serving.triton.protocol import unpack
from vlops.tasks import TASKS


class Eager:
    """Stands where an onnxruntime session does."""

    def __init__(self, graph, bf16=False):
        self.graph, self.bf16 = graph.eval(), bf16
        samples = zip(graph.inputs, graph.sample(2, 2), strict=True)
        inputs = [SimpleNamespace(name=name, shape=sample.shape) for name, sample in samples]
        self.get_inputs, self.get_providers = lambda: inputs, list

    def run(self, names, inputs):
        with torch.inference_mode(), torch.autocast("cpu", enabled=self.bf16):
            found = self.graph(*(torch.as_tensor(inputs[name]) for name in self.graph.inputs))
        outputs = dict(zip(self.graph.outputs, found, strict=True))
        wanted = (outputs[name] for name in names or outputs)
        return [(one.float() if one.is_floating_point() else one).numpy() for one in wanted]


def eager_runtime(root, bundle, checkpoint, precision="float32"):
    model = load_model(Path(checkpoint), Path(root)).requires_grad_(False)
    if isinstance(network := model.network, Writing):
        # Gathered once, as in the exported graph.
        table = network.words(network.writable)
        network.logits = lambda states: torch.nn.functional.linear(states, table).float()
    heads = [TASKS[task].head for task in Manifest.read(Path(bundle)).tasks]
    bf16 = precision == "bf16"
    graphs = {graph.name: Eager(graph, bf16) for graph in graphs_of(model, heads, Path(root))}
    with patch("vlops.serving.graphs.open_graph", lambda file, *_: graphs[file.stem]):
        runtime = Runtime(Path(bundle), "cpu")
    runtime.graphs._one_core = None
    return runtime


if __name__ == "__main__":
    runtime = eager_runtime(*sys.argv[1:])
    for line in sys.stdin:
        parts = ([list(map(base64.b64decode, one))] for one in json.loads(line))
        print(json.dumps(runtime.answer([Request(*unpack(one)) for one in parts])), flush=True)
