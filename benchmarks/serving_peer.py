"""The peer in serving.py: a checkpoint in eager PyTorch, as a Triton model or as a command.

It decodes and batches with vlops's own code. In Triton it is called directly, with no router or
metrics. Beside an int8 bundle it lowers its precision too, to bf16, if the CPU has that.
"""

import json
import sys
from pathlib import Path


class Eager:
    """Stands where an onnxruntime session does."""

    def __init__(self, graph, inputs, bf16=False):
        self.graph, self.get_inputs, self.bf16 = graph.eval(), lambda: inputs, bf16

    def run(self, names, inputs):
        import torch

        # An exported graph drops the inputs that it has no use for.
        given = (inputs.get(name, []) for name in self.graph.inputs)
        with torch.inference_mode(), torch.autocast("cpu", enabled=self.bf16):
            outputs = dict(zip(self.graph.outputs, self.graph(*map(torch.as_tensor, given))))  # noqa: B905
        wanted = (outputs[name] for name in names or outputs)
        return [(one.float() if one.is_floating_point() else one).numpy() for one in wanted]


def eager_runtime(root, bundle, checkpoint, precision="float32"):
    from types import SimpleNamespace

    from vlops.export.bundle import graphs_of
    from vlops.modeling.model import load_model
    from vlops.serving.runtime import Runtime
    from vlops.tasks import TASKS
    from vlops.training.device import best_device, uses_bf16

    runtime, model = Runtime(Path(bundle), "cpu"), load_model(Path(checkpoint), Path(root))
    sessions, runtime.graphs._one_core = runtime.graphs._sessions, None
    bf16 = precision == "int8" and uses_bf16(best_device())
    for graph in graphs_of(model, [TASKS[t].head for t in runtime.manifest.tasks], Path(root)):
        inputs = sessions[graph.name].get_inputs()
        shapes = [SimpleNamespace(name=one.name, shape=one.shape) for one in inputs]
        sessions[graph.name] = Eager(graph, shapes, bf16)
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
