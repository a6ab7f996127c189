"""Exporting to ONNX takes most of the tests' time. These spare it where it would show nothing."""

import gc
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils._python_dispatch import TorchDispatchMode

from vlops.export import bundle, writing
from vlops.serving import graphs, sessions


class Eager:
    """A graph in torch, with the face of an onnxruntime session."""

    def __init__(self, graph):
        self.graph, self.rows = graph.eval(), []
        shapes = zip(graph.inputs, graph.sample(2, 2), strict=True)
        self.inputs = [SimpleNamespace(name=name, shape=tensor.shape) for name, tensor in shapes]

    def get_inputs(self):
        return self.inputs

    def get_providers(self):
        return []

    @torch.no_grad()
    def run(self, outputs, inputs):
        tensors = [torch.tensor(inputs[name]) for name in self.graph.inputs]
        self.rows.append(len(tensors[0]))
        found = dict(zip(self.graph.outputs, self.graph(*tensors), strict=True))
        return [found[name].detach().numpy() for name in outputs or found]


class _Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(str(operation))
        return operation(*args, **kwargs or {})


def structure(graph):
    """Two graphs have the same if they differ only in their sizes and weights."""
    inputs = graph.sample(3, 4)
    with torch.no_grad(), _Operations() as operations:
        graph.eval()(*inputs)
    return repr([graph.inputs, graph.outputs, operations.names])


@contextmanager
def exporting_only(is_wanted):
    """Any other graph leaves a number in its file, and runs in torch."""
    spared = {}

    def write(graph, path):
        if is_wanted(graph):
            return writing.write_graph(graph, path)
        spared[number := b"%d" % len(spared)] = Eager(graph)
        return path.write_bytes(number)

    def check(graph, path):
        return path.read_bytes() in spared or writing.check_graph(graph, path)

    def open_graph(path, *options):
        return spared.get(path.read_bytes()) or sessions.open_graph(path, *options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundle, "write_graph", write)
        patch.setattr(bundle, "check_graph", check)
        patch.setattr(graphs, "open_graph", open_graph)
        yield


@contextmanager
def exporting_each_structure_once():
    """Many recipes share a graph, such as that of their text tower."""
    seen = set()

    def is_new(graph):
        before = len(seen)
        seen.add(structure(graph))
        return len(seen) > before

    with exporting_only(is_new), pytest.MonkeyPatch.context() as patch:
        # Torch would build this table for each graph, and the collector would keep walking torch.
        registry = staticmethod(cache(ONNXRegistry.from_torchlib))
        patch.setattr(ONNXRegistry, "from_torchlib", registry)
        patch.setattr("torch.fx.config.do_not_emit_stack_traces", True)
        gc.freeze()
        yield
        gc.unfreeze()
