"""Writing a graph as ONNX. It is refused unless it computes what the model does."""

import logging
import warnings
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript.rewriter import pattern, rewrite
from torch import Tensor

from vlops.core.errors import RefusedError
from vlops.export.graphs import SHORTEST_TEXT, Graph
from vlops.serving.sessions import MAX_BATCH, open_graph, run_graph

# The newest that the onnxruntime in NVIDIA's Triton 24.10 reads.
OPSET, IR_VERSION = 20, 10
# As a share of the output's largest value, or of 1 if that is smaller.
TOLERANCE = 1e-3
# Regions or classes that all but tie may be ranked either way, so such a sample is drawn again.
DRAWS = 3


def write_graph(graph: Graph, path: Path) -> None:
    for exporter in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(exporter).setLevel(logging.ERROR)
    dynamic = tuple(
        {axis: name for axis, name in enumerate(names) if name} for names in graph.inputs.values()
    )
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                graph.eval(),
                graph.sample(rows=11, length=SHORTEST_TEXT + 1),
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=(dynamic,),
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise RefusedError(f"The {graph.name} graph cannot be exported: {cause}") from None
    assert program is not None
    if graph.kind == "image":
        # An image always has its first token, so attention never finds a row that is masked whole.
        rewrite(program.model, [pattern.RewriteRule(_guarded_softmax, softmax)])
    proto = program.model_proto
    proto.ir_version = IR_VERSION
    # The exporter's notes hold source paths, which would leak and would change the digest.
    body = proto.graph
    for part in (body, *body.node, *body.input, *body.output, *body.value_info):
        del part.metadata_props[:]
    onnx.save(proto, path)


def check_graph(graph: Graph, path: Path) -> None:
    """Compare values at the smallest, an odd and the largest batch, on short and long texts."""
    session = open_graph(path, "cpu")
    longest = graph.architecture.text.max_tokens
    lengths = (SHORTEST_TEXT, longest) if "mask" in graph.inputs else (0,)
    for rows, length in product((1, 3, MAX_BATCH[graph.kind]), lengths):
        for _ in range(DRAWS if graph.ranks_regions else 1):
            if not (fault := _fault(graph, session, graph.sample(rows, length))):
                break
        else:
            raise RefusedError(
                f"The {graph.name} graph, at batch {rows} and length {length}, {fault}"
            )


def _fault(graph: Graph, session: Any, inputs: Sequence[Tensor]) -> str | None:
    with torch.no_grad():
        expected = [output.float().numpy() for output in graph.eval()(*inputs)]
    try:
        actual = run_graph(session, dict(zip(graph.inputs, map(np.asarray, inputs), strict=True)))
    except Exception as error:  # onnxruntime's errors have no common base.
        return f"does not run: {error}"
    for name, got, wanted in zip(graph.outputs, actual, expected, strict=True):
        gap = np.abs(got - wanted).max() if got.shape == wanted.shape else np.inf
        if not gap <= TOLERANCE * max(1, np.abs(wanted).max()):
            return f"gives {name} that is {gap:.2g} from the model's."
    return None


def _guarded_softmax(op: Any, scores: Any) -> Any:
    weights = softmax(op, scores)
    return op.Where(op.IsNaN(weights), pattern.ANY_VALUE, weights)


def softmax(op: Any, scores: Any, **_: Any) -> Any:
    return op.Softmax(scores, axis=-1)
