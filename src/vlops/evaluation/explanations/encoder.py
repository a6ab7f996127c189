"""A pretrained model of the BERT family, reading plain texts."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from vlops.core.errors import UsageError
from vlops.core.preprocessing import Wording, pad, to_tokens
from vlops.modeling.encoders.backbones import load_transformers_model
from vlops.modeling.tokenizer import pretrained_tokenizer
from vlops.training.device import best_device

MAX_TOKENS = 128
BATCH = 64


class TextEncoder(nn.Module):
    def __init__(self, folder: Path, layer: int | None = None) -> None:
        """It gives the states after `layer`, which by default is the last."""
        super().__init__()
        self.model = load_transformers_model(folder).to(best_device())
        if self.model.main_input_name != "input_ids" or not hasattr(self.model, "embeddings"):
            raise UsageError(f"{folder} is no text encoder like BERT. Name one that is.")
        self.tokenizer = pretrained_tokenizer(folder, MAX_TOKENS)
        layers = self.model.config.num_hidden_layers
        self.layer = layer or layers
        if self.layer > layers:
            raise UsageError(f"{folder} has no layer {layer}. Choose one from 1 to {layers}.")
        self.eval()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        output = self.model(input_ids=ids, attention_mask=mask, output_hidden_states=True)
        return output.hidden_states[self.layer]

    @torch.no_grad()
    def states(self, texts: Sequence[Wording]) -> list[Tensor]:
        """Each text's (tokens, width), with [CLS] and [SEP]. A repeated text is read once."""
        distinct = sorted(dict.fromkeys(texts), key=lambda text: sum(map(len, text)))
        found: dict[Wording, Tensor] = {}
        for some in batched(distinct, BATCH):
            ids, mask = token_batch(self.tokenizer, some)
            for text, states, real in zip(some, self(ids, mask).cpu(), mask.cpu(), strict=True):
                found[text] = states[real]
        return [found[text] for text in texts]


def token_batch(tokenizer: Tokenizer, texts: Sequence[Wording]) -> tuple[Tensor, Tensor]:
    """Padded ids, and a mask that is true where they are real."""
    ids, mask = pad([np.array(text.ids, np.int64) for text in to_tokens(tokenizer, texts)])
    return torch.from_numpy(ids).to(best_device()), torch.from_numpy(mask).to(best_device())
