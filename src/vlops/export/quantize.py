"""An image graph whose matrix products run in 8-bit integers, for serving on CPUs.

Its scales are found as it runs, from all that it is given. So it is made to take exactly one
image, and no answer depends on the others in a batch.
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed
from onnxscript.optimizer import optimize
from onnxscript.rewriter import pattern, rewrite

from vlops.core.errors import RefusedError
from vlops.export.writing import softmax
from vlops.serving.sessions import open_graph

# This catches a graph that rounding has ruined. Whether it is good enough is for the gate to say.
LEAST_COSINE = 0.9
COMPARED = ["states", "unit_embedding"]
# Large enough for an attention mask to be worked out once, here.
LARGEST_CONSTANT = 2**20


def quantize_image_graph(path: Path, pixels: NDArray[np.uint8]) -> None:
    """Rewrite the graph in place, and compare the two on one image."""
    inputs = {"pixels": pixels[None]}
    expected = open_graph(path, "cpu").run(COMPARED, inputs)
    model = onnx.load(path)
    make_input_shape_fixed(model.graph, "pixels", list(inputs["pixels"].shape))
    model = optimize(model, input_size_limit=LARGEST_CONSTANT, output_size_limit=LARGEST_CONSTANT)
    model = optimize(rewrite(model, [pattern.RewriteRule(_masked, softmax, _masks_nothing)]))
    del model.graph.value_info[:]
    logging.disable(logging.WARNING)  # It advises a preparation that has just been done.
    try:
        # Full 8-bit weights would overflow the 16-bit sums of CPUs without VNNI.
        options = {"per_channel": True, "reduce_range": True}
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], **options)
    finally:
        logging.disable(logging.NOTSET)
    for got, wanted in zip(open_graph(path, "cpu").run(COMPARED, inputs), expected, strict=True):
        cosine = np.vdot(got, wanted) / np.linalg.norm(got) / np.linalg.norm(wanted)
        if not cosine >= LEAST_COSINE:
            raise RefusedError(
                f"In int8, the image graph's output has a cosine of {cosine:.2f} with the "
                "model's. Set `precision: float32`."
            )


def _masked(op: Any, scores: Any, mask: Any) -> Any:
    return softmax(op, op.Add(scores, mask))


def _masks_nothing(_: Any, scores: Any, mask: Any) -> bool:
    return mask.const_value is not None and not mask.const_value.numpy().any()
