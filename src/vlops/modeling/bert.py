"""Reading a BERT or RoBERTa checkpoint into the shared blocks."""

from pathlib import Path

import torch
from torch import nn

from vlops.core.errors import UsageError
from vlops.modeling.embedders import TokenEmbedder
from vlops.modeling.encoders.backbones import load_transformers_model
from vlops.modeling.stack import Shape, Stack

BLOCK_NAMES = {
    "attention.layer.query": "attention.self.query",
    "attention.layer.key": "attention.self.key",
    "attention.layer.value": "attention.self.value",
    "attention.layer.output": "attention.output.dense",
    "attention.norm": "attention.output.LayerNorm",
    "feed_forward.layer.0": "intermediate.dense",
    "feed_forward.layer.2": "output.dense",
    "feed_forward.norm": "output.LayerNorm",
}


class Bert:
    def __init__(self, folder: Path, dropout: float) -> None:
        self._model = load_transformers_model(folder)
        config = self._model.config
        if config.model_type not in ("bert", "roberta") or config.hidden_act != "gelu":
            raise UsageError(
                "The text backbone must be a BERT or RoBERTa model, or the same CLIP or SigLIP "
                f"checkpoint as the vision backbone, but {folder} is {config.model_type}."
            )
        self.layers: int = config.num_hidden_layers
        self.shape = Shape(
            config.hidden_size,
            config.num_attention_heads,
            config.intermediate_size,
            dropout,
            norm_first=False,
            norm_epsilon=config.layer_norm_eps,
        )

    @torch.no_grad()
    def embedder(self, max_tokens: int) -> TokenEmbedder:
        source = self._model.embeddings
        # RoBERTa counts positions on from the id of its padding.
        positions = source.position_embeddings.weight[getattr(source, "padding_idx", -1) + 1 :]
        if max_tokens > (limit := len(positions)):
            raise UsageError(f"text.max_tokens is {max_tokens}, but the backbone reads {limit}.")
        embedder = TokenEmbedder(source.word_embeddings.num_embeddings, max_tokens, self.shape)
        embedder.words.load_state_dict(source.word_embeddings.state_dict())
        embedder.norm.load_state_dict(source.LayerNorm.state_dict())
        # Text is always BERT's first segment, so that vector is folded into the positions.
        segment = source.token_type_embeddings.weight[0]
        embedder.positions.copy_(positions[:max_tokens] + segment)
        return embedder

    def fill(self, stack: Stack, first: int = 0) -> list[nn.Module]:
        """Copy BERT's layers, from `first` on, into a stack. Returns the parts that they filled."""
        if (last := first + len(stack.blocks)) > self.layers:
            raise UsageError(f"text.layers is {last}, but the backbone has {self.layers}.")
        filled = []
        for block, source in zip(stack.blocks, self._model.encoder.layer[first:last], strict=True):
            for ours, theirs in BLOCK_NAMES.items():
                filled.append(block.get_submodule(ours))
                filled[-1].load_state_dict(source.get_submodule(theirs).state_dict())
        return filled
