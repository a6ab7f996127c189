from pathlib import Path

import onnx
import pytest
import torch

from vlops.core.errors import RefusedError
from vlops.export.graphs import TextGraph
from vlops.export.writing import check_graph
from vlops.modeling.model import load_model


@pytest.fixture
def model(trained_once):
    return load_model(trained_once.root / "runs/shop/finetune/checkpoint", trained_once.root)


@pytest.fixture
def bundle(trained_once):
    return trained_once.root / "runs/shop/export/bundle"


def text_graph(model):
    return TextGraph(model, ["matching"], Path())


def test_a_graph_that_differs_from_the_model_is_refused(model, bundle):
    check_graph(text_graph(model), bundle / "text.onnx")
    with torch.no_grad():
        model.network.text_embedder.positions[-1, 0] += 1  # Only the longest text reaches it.
    with pytest.raises(RefusedError, match="length 32, gives states"):
        check_graph(text_graph(model), bundle / "text.onnx")


def test_a_graph_frozen_at_one_shape_is_refused(model, bundle, tmp_path):
    graph = onnx.load(bundle / "text.onnx")
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(graph, tmp_path / "text.onnx")
    with pytest.raises(RefusedError, match=r"batch 3 .* does not run"):
        check_graph(text_graph(model), tmp_path / "text.onnx")


def test_graphs_suit_triton_and_hold_no_source_paths(bundle):
    for path in bundle.glob("*.onnx"):
        graph = onnx.load(path)
        assert graph.ir_version <= 10
        assert max(opset.version for opset in graph.opset_import) <= 21
        assert b"vlops/modeling" not in path.read_bytes()
