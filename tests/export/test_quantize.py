import numpy as np
import onnx

from vlops.export.quantize import quantize_image_graph
from vlops.serving.bundle import Manifest
from vlops.serving.graphs import Graphs
from vlops.serving.runtime import Runtime


def test_an_int8_answer_is_close_to_the_exact_one_and_the_same_in_any_batch(trained):
    bundle = trained.root / "runs/shop/export/bundle"
    manifest = Manifest.read(bundle)
    size = manifest.image_size
    dark, bright = (
        np.random.default_rng(0).integers(top, size=(size, size, 3), dtype="u1") for top in (9, 256)
    )
    [exact] = Runtime(bundle).graphs.encode_pixels([dark])

    quantize_image_graph(bundle / "image.onnx", bright)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(bundle / "image.onnx").graph.node}
    graphs = Graphs(bundle, manifest.model_copy(update={"precision": "int8"}))
    [alone], [_, among, _] = (
        graphs.encode_pixels([dark]),
        graphs.encode_pixels([bright, dark, bright]),
    )
    assert np.array_equal(alone.states, among.states)
    assert alone.embedding @ exact.embedding > 0.99
