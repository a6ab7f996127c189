"""The peer in serving.py: a checkpoint in eager PyTorch, as a Triton model or as a command.

It decodes and batches with vlops's own code. In Triton it is called directly, with no router or
metrics.
"""

import json
import sys
from pathlib import Path


class Eager:
    """Stands where an onnxruntime session does."""

    def __init__(self, graph, inputs):
        self.graph, self.get_inputs = graph.eval(), lambda: inputs

    def run(self, names, inputs):
        import torch

        # An exported graph drops the inputs that it has no use for.
        given = (inputs.get(name, []) for name in self.graph.inputs)
        with torch.inference_mode():
            outputs = dict(zip(self.graph.outputs, self.graph(*map(torch.as_tensor, given))))  # noqa: B905
        return [outputs[name].numpy() for name in names or outputs]


def eager_runtime(root, bundle, checkpoint):
    from types import SimpleNamespace

    from vlops.export.bundle import graphs_of
    from vlops.modeling.model import load_model
    from vlops.serving.runtime import Runtime
    from vlops.tasks import TASKS

    runtime, model = Runtime(Path(bundle), "cpu"), load_model(Path(checkpoint), Path(root))
    sessions, runtime.graphs._one_core = runtime.graphs._sessions, None
    for graph in graphs_of(model, [TASKS[t].head for t in runtime.manifest.tasks], Path(root)):
        inputs = sessions[graph.name].get_inputs()
        shapes = [SimpleNamespace(name=one.name, shape=one.shape) for one in inputs]
        sessions[graph.name] = Eager(graph, shapes)
    return runtime


class TritonPythonModel:
    def initialize(self, args):
        imports, paths = json.loads(Path(__file__).with_name("paths.json").read_text())
        # Appended, so that the numpy which this Triton needs comes first.
        sys.path += imports
        self.runtime = eager_runtime(*paths)

    def execute(self, batch):
        import triton_python_backend_utils as pb

        from vlops.serving.runtime import Request
        from vlops.serving.triton.protocol import PARTS, to_array, unpack

        parts = (pb.get_input_tensor_by_name(one, PARTS).as_numpy() for one in batch)
        results = self.runtime.answer([Request(*unpack(one)) for one in parts])
        tensors = (pb.Tensor("result", to_array([json.dumps(one)])[None]) for one in results)
        return [pb.InferenceResponse([tensor]) for tensor in tensors]


if __name__ == "__main__":
    from vlops.serving.runtime import Request

    lines = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
    requests = [
        Request(one["task"], [Path(file).read_bytes() for file in one["image"]], one["text"])
        for one in lines
    ]
    print(json.dumps(eager_runtime(*sys.argv[2:]).answer(requests)))
