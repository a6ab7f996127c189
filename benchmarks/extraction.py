"""Extracting features, beside a DataLoader loop: python benchmarks/extraction.py DATA

Each side loads the backbone, reads Flickr8k photos, and writes the same rows to disk in float16.
"""

import os
import shutil
import sys
import tempfile
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers
from building import add_rows
from measuring import DEVICE, ON_GPU, SIZE, Measured, apart, compare, operations, timed
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader

from vlops import api
from vlops.core.files import file_digest
from vlops.core.pretrained import locate, revision_of
from vlops.core.recipes import resolve_recipe
from vlops.training.device import mixed_precision, uses_bf16
from vlops.training.extraction import extract_features
from vlops.training.features import Encoder

# At `base`, few recipes have a backbone that is frozen and is no detector.
RECIPE = "nlx-gpt" if ON_GPU else "albef"
COUNTS = (1024, 7000) if ON_GPU else (32, 480)
PEERS_BATCH = 128 if ON_GPU else 8
# Ours, the peer's and the target. Without bf16 in the hardware, only the first is run.
PRECISIONS = [
    ("float32", "float32", "never slower"),
    ("bf16", "float32", "2x"),
    ("bf16", "bf16", "none"),
][: 3 if uses_bf16(DEVICE) else 1]


def encoder_of(root: Path) -> Encoder:
    project = api.Project(root)
    recipe = resolve_recipe(project, RECIPE, {"recipe": RECIPE, "size": SIZE})
    backbone = recipe.vision.backbone
    return Encoder(project, recipe.vision, {backbone: revision_of(backbone, root)})


def ours(root: Path, photos: list[Path]) -> Measured:
    encoder, digests = encoder_of(root), list(map(file_digest, photos))
    measured = timed(lambda: extract_features(encoder, set(digests)))
    return measured._replace(result=measured.result.read(digests[:8]))


def prepared(processor, photos: list[Path]) -> torch.Tensor:
    return processor([Image.open(one).convert("RGB") for one in photos], return_tensors="pt")[
        "pixel_values"
    ]


def peer(root: Path, photos: list[Path]) -> Measured:
    vision = encoder_of(root).vision
    folder, size = locate(vision.backbone, root), dict.fromkeys(("height", "width"), 224)

    @torch.inference_mode()
    def extract() -> np.ndarray:
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, size=size, do_center_crop=False
        )
        model = transformers.AutoModel.from_pretrained(folder)
        model = getattr(model, "vision_model", model).to(DEVICE).eval()
        loader = DataLoader(
            photos,
            PEERS_BATCH,
            collate_fn=partial(prepared, processor),
            num_workers=min(8, os.cpu_count() // 2),
            pin_memory=ON_GPU,
            multiprocessing_context="fork",
        )
        rows = []
        for pixels in loader:
            with mixed_precision(DEVICE):
                output = model(pixels.to(DEVICE, non_blocking=True))
            states = output.last_hidden_state
            summary, cells = states[:, :1], states[:, 1:]
            if vision.pooled:
                summary, cells = output.pooler_output[:, None], states
            if vision.grid:
                cells = cells.mT.unflatten(2, (int(cells.shape[1] ** 0.5), -1))
                cells = F.adaptive_avg_pool2d(cells, vision.grid).flatten(2).mT
            rows.append(torch.cat([summary, cells], dim=1).half().cpu().numpy())
        with (root / "peer.npy").open("wb") as file:
            for some in rows:
                np.save(file, some)
        return rows[0][:8]

    return timed(extract)


def operations_for_a_photo(root: Path) -> int:
    encoder = encoder_of(root)
    blank = np.zeros((1, encoder.vision.image_size, encoder.vision.image_size, 3), np.uint8)
    encoder.encode_pixels(blank)
    return operations(lambda: encoder.encode_pixels(blank))


def main(images: Path, root: Path) -> None:
    photos = sorted(images.glob("*.jpg"))[: max(COUNTS)]
    rows = [{"image": photo.name, "caption": photo.stem} for photo in photos]
    add_rows(api.init_project(root), "photos", rows, images)
    each = operations_for_a_photo(root)

    @cache
    def measure(side, precision: str, count: int) -> Measured:
        for folder in list(root.glob("**/features")):
            shutil.rmtree(folder)
        return apart(side, root, photos[:count])

    for count, (own, peers, target) in product(COUNTS, PRECISIONS):
        sides = []
        for side, precision in ((peer, peers), (ours, own)):
            os.environ["VLOPS_FLOAT32"] = str(int(precision == "float32"))
            sides.insert(0, measure(side, precision, count))
        got, wanted = (torch.tensor(side.result).float().flatten(1) for side in sides)
        assert F.cosine_similarity(got, wanted).min() > 0.995
        compare(
            f"Extracting features of {count:,} photos, {own} against {peers}",
            *sides,
            count=count,
            unit="photos",
            target=target,
            command="python benchmarks/extraction.py DATA",
            work=each * count,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1], "flickr8k/images"), Path(scratch))
