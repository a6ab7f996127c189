"""Features: what the frozen part of a model makes of each image, stored once and memory-mapped.

If the backbone is trained, the frozen part is only decoding and resizing, and pixels are stored.
A shard is a folder in the store with `rows.npy`, and `images.json` to say whose each row is.
"""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from vlops.core.code import code_digest
from vlops.core.errors import VlopsError
from vlops.core.files import digest_of, read_json, require_space, write_json
from vlops.core.preprocessing import to_pixels
from vlops.core.pretrained import locate
from vlops.core.progress import progress
from vlops.core.project import Project
from vlops.core.recipes import Vision
from vlops.data.shards import ImageStore
from vlops.modeling.backbones import Backbone
from vlops.training.device import best_device, mixed_precision

log = logging.getLogger(__name__)

SHARD_IMAGES = 1024
BATCH_IMAGES = {"cpu": 8, "cuda": 128}


@dataclass
class Encoder:
    project: Project
    vision: Vision
    revision: str | None

    @property
    def key(self) -> str:
        """Covers all that decides an image's features, and nothing else."""
        weights = [self.revision, self.vision.grid] if self.vision.frozen else None
        return digest_of(
            [self.vision.image_size, weights, code_digest("preprocessing", "features")]
        )

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray:
        if not self.vision.frozen:
            return pixels
        device = best_device()
        with torch.inference_mode(), mixed_precision(device):
            features = self._backbone(torch.from_numpy(pixels).to(device)).half()
        if not features.isfinite().all():
            raise VlopsError(
                f"The outputs of {self.vision.backbone} do not fit in 16 bits. "
                "Choose another backbone, or set vision.frozen to false."
            )
        return features.cpu().numpy()

    @cached_property
    def _backbone(self) -> Backbone:
        folder = locate(self.vision.backbone, self.project.root, self.revision)
        return Backbone(self.vision, folder).to(best_device())


class Features:
    def __init__(self, project: Project, encoder: str) -> None:
        self._rows: dict[str, tuple[NDArray, int]] = {}
        for name in project.store.names(f"features/{encoder}"):
            shard = project.store.fetch(f"features/{encoder}/{name}")
            rows = np.load(shard / "rows.npy", mmap_mode="r")
            for row, image in enumerate(read_json(shard / "images.json")):
                self._rows.setdefault(image, (rows, row))

    def __contains__(self, image: str) -> bool:
        return image in self._rows

    def read(self, images: Iterable[str]) -> NDArray:
        return np.stack([rows[row] for rows, row in map(self._rows.__getitem__, images)])


def extract_features(encoder: Encoder, images: set[str]) -> Features:
    """Encode those of the images that the store has no features for, a shard at a time."""
    project = encoder.project
    stored = Features(project, encoder.key)
    missing = sorted(image for image in images if image not in stored)
    if not missing:
        return stored
    log.info("Extracting features of %d new images, of %d in all", len(missing), len(images))
    size = encoder.vision.image_size
    row = encoder(np.zeros((1, size, size, 3), np.uint8))
    # Twice over, since the default remote is on this disk too.
    require_space(project.root, 2 * row.nbytes * len(missing), "Extracting features")

    files, batch = ImageStore(project), BATCH_IMAGES[best_device().type]
    with progress("Extracting", len(missing)) as advance, ThreadPoolExecutor() as pool:
        for shard in _chunks(missing, SHARD_IMAGES):
            # The pool decodes ahead while the backbone works.
            decoded = pool.map(lambda image: to_pixels(files.read(image), size), shard)
            rows = []
            for some in _chunks(shard, batch):
                rows.append(encoder(np.stack([next(decoded) for _ in some])))
                advance(len(some))
            with project.store.writing(f"features/{encoder.key}/{digest_of(shard)}") as draft:
                draft.mkdir()
                np.save(draft / "rows.npy", np.concatenate(rows))
                write_json(draft / "images.json", shard)
    return Features(project, encoder.key)


def _chunks(items: Sequence[str], size: int) -> list[Sequence[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
