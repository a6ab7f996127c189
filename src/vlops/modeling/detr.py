"""Reading a DETR checkpoint into the shared blocks."""

from pathlib import Path

from torch import nn

from vlops.core.architecture import Architecture
from vlops.core.errors import UsageError
from vlops.core.files import read_json
from vlops.modeling.encoders.backbones import load_transformers_model
from vlops.modeling.stack import Stack
from vlops.tasks.base import label_key

PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
BLOCK_NAMES = {
    **{f"attention.layer.{a}": f"self_attn.{b}" for a, b in PROJECTIONS.items()},
    "attention.norm": "self_attn_layer_norm",
    "feed_forward.layer.0": "mlp.fc1",
    "feed_forward.layer.2": "mlp.fc2",
    "feed_forward.norm": "final_layer_norm",
}
CROSS_ATTENTION_NAMES = {
    **{f"cross_attention.layer.{a}": f"encoder_attn.{b}" for a, b in PROJECTIONS.items()},
    "cross_attention.norm": "encoder_attn_layer_norm",
}


class Detr:
    """Each `fill` returns the parts that it has filled."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        if read_json(folder / "config.json").get("model_type") != "detr":
            raise UsageError(f"queries.start must be a DETR model, and {folder} is not.")
        self._model = load_transformers_model(folder, "DetrForObjectDetection")
        config, width = self._model.config, self._model.config.d_model
        shape = width, config.encoder_attention_heads, config.encoder_ffn_dim / width
        if shape != (architecture.width, architecture.heads, architecture.expansion):
            raise UsageError(
                f"To start from this DETR, set width to {shape[0]}, heads to {shape[1]} and "
                f"expansion to {shape[2]:g}."
            )
        # By its label's key, each class's weights and bias. The background's key is None.
        head = self._model.class_labels_classifier
        keys = [*(label_key(config.id2label[n]) for n in range(config.num_labels)), None]
        self.classes = dict(
            zip(keys, zip(head.weight.data, head.bias.data, strict=True), strict=True)
        )

    def fill_projection(self, projection: nn.Linear) -> list[nn.Module]:
        source = self._model.model.input_projection
        projection.load_state_dict({"weight": source.weight.flatten(1), "bias": source.bias})
        return [projection]

    def fill_encoder(self, *stacks: Stack) -> list[nn.Module]:
        blocks = [block for stack in stacks for block in stack.blocks]
        return _fill(blocks, self._model.model.encoder.layers, BLOCK_NAMES)

    def fill_decoder(self, stack: Stack, boxes: nn.Sequential, queries: nn.Embedding) -> list:
        model, names = self._model.model, BLOCK_NAMES | CROSS_ATTENTION_NAMES
        if len(queries.weight) > len(positions := model.query_position_embeddings.weight):
            raise UsageError(f"queries.things can be {len(positions)} at most with this DETR.")
        queries.load_state_dict({"weight": positions[: len(queries.weight)]})
        stack.norm.load_state_dict(model.decoder.layernorm.state_dict())
        for ours, theirs in zip(boxes[::2], self._model.bbox_predictor.layers, strict=True):
            ours.load_state_dict(theirs.state_dict())
        return [queries, stack.norm, boxes, *_fill(list(stack.blocks), model.decoder.layers, names)]


def _fill(blocks: list[nn.Module], layers: nn.ModuleList, names: dict[str, str]) -> list[nn.Module]:
    if len(blocks) > len(layers):
        raise UsageError(f"A stack has {len(blocks)} layers, but this DETR's has {len(layers)}.")
    for block, layer in zip(blocks, layers, strict=False):
        for ours, theirs in names.items():
            block.get_submodule(ours).load_state_dict(layer.get_submodule(theirs).state_dict())
    return blocks
