"""Reading a GPT-2 checkpoint into the shared blocks."""

from pathlib import Path

import torch
from torch import nn

from vlops.core.errors import UsageError
from vlops.modeling.encoders.backbones import load_transformers_model
from vlops.modeling.stack import ACTIVATIONS, Shape, Stack

# GPT-2 keeps its matrices transposed, and its first three as one.
MATRICES = {
    "attn.c_attn": [f"attention.layer.{part}" for part in ("query", "key", "value")],
    "attn.c_proj": ["attention.layer.output"],
    "mlp.c_fc": ["feed_forward.layer.0"],
    "mlp.c_proj": ["feed_forward.layer.2"],
}
NORMS = {"ln_1": "attention.norm", "ln_2": "feed_forward.norm"}


class Gpt2:
    def __init__(self, folder: Path, dropout: float) -> None:
        self._model = load_transformers_model(folder)
        config = self._model.config
        if config.model_type != "gpt2" or config.activation_function not in ACTIVATIONS:
            raise UsageError(
                f"A writer's text backbone must be a GPT-2 model, and {folder} is not."
            )
        self.shape = Shape(
            config.n_embd,
            config.n_head,
            config.n_inner or 4 * config.n_embd,
            dropout,
            norm_epsilon=config.layer_norm_epsilon,
            activation=config.activation_function,
            causal=True,
        )

    @torch.no_grad()
    def fill(self, words: nn.Embedding, positions: nn.Embedding, stack: Stack) -> list[nn.Module]:
        """Returns the parts that it has filled. Cross-attention is not among them."""
        model, length = self._model, len(positions.weight)
        if length > model.config.n_positions or len(stack.blocks) > len(model.h):
            raise UsageError(
                f"The backbone has {len(model.h)} layers and reads {model.config.n_positions} "
                f"tokens, but text.layers is {len(stack.blocks)} and a text and its reply take "
                f"{length}."
            )
        count = min(len(words.weight), len(model.wte.weight))
        words.weight[:count] = model.wte.weight[:count]
        positions.weight.copy_(model.wpe.weight[:length])
        stack.norm.load_state_dict(model.ln_f.state_dict())
        filled: list[nn.Module] = [words, positions, stack.norm]
        for block, source in zip(stack.blocks, model.h, strict=False):
            for theirs, names in MATRICES.items():
                both = source.get_submodule(theirs)
                parts = both.weight.T.chunk(len(names)), both.bias.chunk(len(names))
                for name, weight, bias in zip(names, *parts, strict=True):
                    block.get_submodule(name).load_state_dict({"weight": weight, "bias": bias})
            for theirs, name in NORMS.items():
                block.get_submodule(name).load_state_dict(source.get_submodule(theirs).state_dict())
            filled += map(block.get_submodule, ("attention", "feed_forward"))
        return filled
