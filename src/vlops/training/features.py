"""Features: what the frozen part of a model makes of each input, stored once.

If the backbone is trained, the frozen part is only decoding and resizing, and pixels are stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from vlops.core.architecture import Architecture, Vision
from vlops.core.code import code_digest
from vlops.core.errors import VlopsError
from vlops.core.files import digest_of
from vlops.core.preprocessing import Wording, pad, to_tokens
from vlops.core.pretrained import locate
from vlops.core.project import Project
from vlops.modeling.encoders import image_encoder
from vlops.modeling.encoders.aligned import AlignedTexts, aligned_tokenizer
from vlops.training.device import best_device, mixed_precision


@dataclass
class Encoder:
    project: Project
    vision: Vision
    # Of each pretrained model, by its name.
    revisions: dict[str, str]
    # Where texts are cut, if the backbone is a CLIP or SigLIP checkpoint that reads them too.
    max_tokens: int | None = None

    @classmethod
    def of(cls, project: Project, architecture: Architecture, revisions: dict[str, str]) -> Self:
        max_tokens = architecture.text.max_tokens if architecture.aligned else None
        return cls(project, architecture.vision, revisions, max_tokens)

    @property
    def key(self) -> str:
        """Covers all that decides an input's features, and nothing else."""
        vision = self.vision
        frozen: list[object] = []
        if vision.frozen:
            frozen += [self.revisions[vision.backbone], vision.grid, vision.pooled, self.max_tokens]
        if vision.frozen and vision.regions and vision.detector:
            frozen += [self.revisions[vision.detector], vision.regions.least, vision.regions.most]
        return digest_of([vision.image_size, frozen, code_digest("preprocessing", "features")])

    @property
    def stores_texts(self) -> bool:
        return self.vision.frozen and self.max_tokens is not None

    def encode_pixels(self, pixels: NDArray[np.uint8]) -> NDArray:
        return self._run(self._for_images, pixels) if self.vision.frozen else pixels

    def encode_texts(self, texts: Sequence[Wording]) -> NDArray:
        tokenizer, encoder = self._for_texts
        return self._run(encoder, *pad([np.array(t.ids) for t in to_tokens(tokenizer, texts)]))

    def _run(self, encoder: torch.nn.Module, *inputs: NDArray) -> NDArray:
        device = best_device()
        with torch.inference_mode(), mixed_precision(device):
            features = encoder(*(torch.from_numpy(one).to(device) for one in inputs)).half()
        if not features.isfinite().all():
            raise VlopsError(
                f"The outputs of {self.vision.backbone} do not fit in 16 bits. "
                "Choose another backbone, or set vision.frozen to false."
            )
        return features.cpu().numpy()

    def _folder(self, name: str) -> Path:
        return locate(name, self.project.root, self.revisions[name])

    @cached_property
    def _for_images(self) -> torch.nn.Module:
        encoder = image_encoder(self.vision, self.max_tokens is not None, self._folder)
        return encoder.to(best_device()).eval()

    @cached_property
    def _for_texts(self) -> tuple[Any, torch.nn.Module]:
        assert self.max_tokens
        folder = self._folder(self.vision.backbone)
        encoder = AlignedTexts(folder, self.max_tokens).to(best_device()).eval()
        return aligned_tokenizer(folder, self.max_tokens), encoder
