"""A model as three ONNX graphs, each refused unless it computes what the model does."""

import logging
import warnings
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from vlops.core.errors import RefusedError
from vlops.modeling.model import Model
from vlops.modeling.objectives import Pairs
from vlops.modeling.stack import Stream
from vlops.serving.graphs import MAX_BATCH, open_graph

# The newest that the onnxruntime in NVIDIA's Triton 24.10 reads.
OPSET, IR_VERSION = 20, 10
# As a share of the output's largest value, or of 1 if that is smaller.
TOLERANCE = 1e-3
SHORTEST_TEXT = 2


class Graph(nn.Module):
    name: str
    # Each input, and the names of its leading dimensions, which may vary.
    inputs: dict[str, tuple[str, ...]]
    outputs: Sequence[str] = ("states", "unit_embedding")

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        """Random inputs of this size."""
        raise NotImplementedError


class ImageGraph(Graph):
    name = "image"
    inputs = {"pixels": ("images",)}

    def __init__(self, model: Model, root: Path) -> None:
        super().__init__(model)
        self.vision = model.description.architecture.vision
        self.frozen = model.description.backbone(root) if self.vision.frozen else nn.Identity()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        images = self.model.network.encode_images(self.frozen(pixels))
        return images.states, self.model.network.embed_images(images)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        size = self.vision.image_size
        return (torch.randint(256, (rows, size, size, 3), dtype=torch.uint8),)


class TextGraph(Graph):
    name = "text"
    inputs = {"ids": ("texts", "length"), "mask": ("texts", "length")}

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        texts = self.model.network.encode_texts(ids, mask)
        return texts.states * mask[..., None], self.model.network.embed_texts(texts)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        ids = torch.randint(self.model.tokenizer.get_vocab_size(), (rows, length))
        return ids, _ragged_mask(rows, length)


class PairGraph(Graph):
    name = "pair"
    inputs = {
        "image_states": ("images",),
        "image_index": ("pairs",),
        "text_states": ("pairs", "length"),
        "mask": ("pairs", "length"),
    }

    def __init__(self, model: Model, heads: Sequence[str]) -> None:
        super().__init__(model)
        self.outputs = heads

    def forward(
        self, image_states: Tensor, image_index: Tensor, text_states: Tensor, mask: Tensor
    ) -> tuple[Tensor, ...]:
        images, texts = Stream(image_states), Stream(text_states, mask)
        pairs = Pairs(self.model.network, images, texts, image_index)
        return tuple(self.model.objectives[head].predict(pairs) for head in self.outputs)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        images = (rows + 1) // 2
        tokens, width = self.model.network.image_embedder.positions.shape
        return (
            torch.randn(images, tokens, width),
            torch.randint(images, (rows,)),
            torch.randn(rows, length, width),
            _ragged_mask(rows, length),
        )


def write_graph(graph: Graph, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    dynamic = [dict(enumerate(dimensions)) for dimensions in graph.inputs.values()]
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                graph.eval(),
                graph.sample(rows=5, length=SHORTEST_TEXT + 1),
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=tuple(dynamic),
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise RefusedError(f"The {graph.name} graph cannot be exported: {cause}") from None
    assert program is not None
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
    longest = graph.model.description.architecture.text.max_tokens
    lengths = (SHORTEST_TEXT, longest) if "mask" in graph.inputs else (0,)
    for rows, length in product((1, 3, MAX_BATCH[graph.name]), lengths):
        inputs = graph.sample(rows, length)
        with torch.no_grad():
            expected = [output.numpy() for output in graph.eval()(*inputs)]
        where = f"The {graph.name} graph, at batch {rows} and length {length},"
        try:
            actual = session.run(
                None, dict(zip(graph.inputs, map(np.asarray, inputs), strict=True))
            )
        except Exception as error:  # onnxruntime's errors have no common base.
            raise RefusedError(f"{where} does not run: {error}") from None
        for name, got, wanted in zip(graph.outputs, actual, expected, strict=True):
            gap = np.abs(got - wanted).max() if got.shape == wanted.shape else np.inf
            if not gap <= TOLERANCE * max(1, np.abs(wanted).max()):
                raise RefusedError(f"{where} gives {name} that is {gap:.2g} from the model's.")


def _ragged_mask(rows: int, length: int) -> Tensor:
    lengths = torch.randint(SHORTEST_TEXT, length + 1, (rows, 1))
    return torch.arange(length) < lengths
