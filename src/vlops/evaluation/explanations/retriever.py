"""How alike photos and questions are, by a CLIP or SigLIP checkpoint."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoConfig

from vlops.core.architecture import Vision
from vlops.core.preprocessing import to_pixels
from vlops.core.progress import batched_with_progress
from vlops.evaluation.explanations.encoder import token_batch
from vlops.modeling.encoders.aligned import AlignedImages, AlignedTexts, aligned_tokenizer
from vlops.training.device import best_device

BATCH = 16


class Retriever:
    def __init__(self, folder: Path, read: Callable[[str], bytes]) -> None:
        """`read` gives a photo's file for its digest."""
        self.read = read
        self.texts = AlignedTexts(folder, max_tokens=1).to(best_device()).eval()
        self.tokenizer = aligned_tokenizer(folder, self.texts.length)
        self.size = AutoConfig.from_pretrained(folder).vision_config.image_size
        vision = Vision(backbone=str(folder), image_size=self.size)
        self.images = AlignedImages(vision, folder).to(best_device()).eval()

    def cosines(self, photos: Sequence[str], questions: Sequence[str]) -> NDArray[np.float32]:
        """A row for each photo, and a column for each question."""
        rows = _embed("Embedding photos", photos, self._photos)
        return (rows @ _embed("Embedding questions", questions, self._questions).T).numpy()

    def _photos(self, digests: Sequence[str]) -> Tensor:
        pixels = np.stack([to_pixels(self.read(digest), self.size) for digest in digests])
        return self.images(torch.from_numpy(pixels).to(best_device()))

    def _questions(self, texts: Sequence[str]) -> Tensor:
        return self.texts(*token_batch(self.tokenizer, texts))


@torch.no_grad()
def _embed(title: str, items: Sequence[str], tower: Callable[[Sequence[str]], Tensor]) -> Tensor:
    embeddings = [tower(some)[:, 0].cpu() for some in batched_with_progress(title, items, BATCH)]
    return F.normalize(torch.cat(embeddings))
