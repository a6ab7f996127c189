"""Features: what the frozen part of a model makes of each input, stored once.

If the backbone is trained, the frozen part is only decoding and resizing, and pixels are stored.
A shard is a folder in the store with `rows.npy`, and `images.json` to say whose each row is. The
texts of a frozen CLIP or SigLIP checkpoint are stored the same way, under their digests.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from vlops.core.files import digest_of, require_space, write_json
from vlops.core.preprocessing import Wording, pad, to_pixels, to_tokens
from vlops.core.pretrained import locate
from vlops.core.progress import progress
from vlops.core.project import Project
from vlops.data.shards import ImageStore
from vlops.modeling.encoders import image_encoder
from vlops.modeling.encoders.aligned import AlignedTexts, aligned_tokenizer
from vlops.training.device import best_device, mixed_precision
from vlops.training.feature_store import Features

log = logging.getLogger(__name__)

SHARD_ROWS = 1024
BATCH_ROWS = {"cpu": 8, "cuda": 128}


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

    def encode_pixels(self, images: Sequence[NDArray[np.uint8]]) -> NDArray:
        pixels = np.stack(images)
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


def text_digest(text: Wording) -> str:
    return digest_of({"text": text})


def extract_features(encoder: Encoder, images: set[str], texts: Iterable[Wording] = ()) -> Features:
    """Encode what the store has no features for, a shard at a time."""
    files, size = ImageStore(encoder.project), encoder.vision.image_size
    _extract(
        encoder,
        "images",
        images,
        lambda one: to_pixels(files.read(one), size),
        encoder.encode_pixels,
    )
    if encoder.stores_texts:
        by_digest = {text_digest(text): text for text in texts}
        _extract(encoder, "texts", set(by_digest), by_digest.__getitem__, encoder.encode_texts)
    return Features(encoder.project, encoder.key)


def _extract(
    encoder: Encoder,
    kind: str,
    digests: set[str],
    read: Callable[[str], Any],
    encode: Callable[[Sequence[Any]], NDArray],
) -> None:
    project = encoder.project
    stored = Features(project, encoder.key)
    if not (missing := sorted(digest for digest in digests if digest not in stored)):
        return
    log.info("Extracting features of %d new %s, of %d in all", len(missing), kind, len(digests))
    row = encode([read(missing[0])])
    # Twice over, since the default remote is on this disk too.
    require_space(project.root, 2 * row.nbytes * len(missing), "Extracting features")

    with progress("Extracting", len(missing)) as advance, ThreadPoolExecutor() as pool:
        for shard in _chunks(missing, SHARD_ROWS):
            # The pool decodes ahead while the backbone works.
            inputs, rows = pool.map(read, shard), []
            for some in _chunks(shard, BATCH_ROWS[best_device().type]):
                rows.append(encode([next(inputs) for _ in some]))
                advance(len(some))
            with project.store.writing(f"features/{encoder.key}/{digest_of(shard)}") as draft:
                draft.mkdir()
                np.save(draft / "rows.npy", np.ascontiguousarray(np.concatenate(rows)))
                write_json(draft / "images.json", shard)


def _chunks(items: Sequence[str], size: int) -> list[Sequence[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
