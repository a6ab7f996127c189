"""How well a photo's copies are found, and how fast the audit answers in a large project.

    python benchmarks/audit.py DATA_FOLDER SCRATCH_FOLDER [recall|make|speed]...

`make` writes the large project (2 GB) to the scratch folder, and `speed` times commands in it.
"""

import io
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from results import record

from vlops import api
from vlops.core.files import read_json, write_json
from vlops.core.records import SPLITS
from vlops.data import holdings, shards, tracking
from vlops.data.datasets import Dataset
from vlops.data.facts import Facts, measure
from vlops.data.fingerprints import erased_copies, fingerprint
from vlops.data.scenes import write_scenes
from vlops.ledger.chain import Ledger
from vlops.release.state import State, write_state

COMMAND = "python benchmarks/audit.py DATA SCRATCH"
QUERIES = 500
# A size as shares of the width and height, a format, and its quality.
CHANGES = {
    "JPEG 75": ((1, 1), "JPEG", 75),
    "JPEG 30": ((1, 1), "JPEG", 30),
    "WebP 60": ((1, 1), "WEBP", 60),
    "doubled": ((2, 2), "JPEG", 85),
    "halved": ((0.5, 0.5), "JPEG", 75),
    "quartered": ((0.25, 0.25), "JPEG", 75),
    "squashed": ((1, 0.6), "JPEG", 75),
}
SHARDS, SHARD_IMAGES, DATASETS, VERSIONS = 400, 2500, 20, 1000


def recall(data: Path, scratch: Path) -> None:
    """Seek changed COCO photos among those of COCO and Flickr8k, by `ImageStore.alike`'s rule."""
    sought = sorted((data / "coco").rglob("*.jpg"))
    files = [*sought, *sorted((data / "flickr8k/images").iterdir())]
    stored = [measure(file.read_bytes(), file.name) for file in files]
    table = shards.facts_table(stored).append_column("offset", pa.array(range(len(stored))))
    shutil.rmtree(scratch / "recall", ignore_errors=True)
    project = api.init_project(scratch / "recall")
    _write_index(project, "all", table)
    store, tombstones = shards.ImageStore(project), {f.sha256: fingerprint(f) for f in stored}
    found: Counter[str] = Counter()
    for file, facts in zip(sought[:QUERIES], stored, strict=False):
        photo = Image.open(file).convert("RGB")
        for name, (shares, format, quality) in CHANGES.items():
            size = [round(side * share) for side, share in zip(photo.size, shares, strict=True)]
            photo.resize(size).save(changed := io.BytesIO(), format, quality=quality)
            query = measure(changed.getvalue())
            matches = {one.sha256 for one in store.alike(query)}
            blocked = set(erased_copies(tombstones, query))
            found.update(
                {name: facts.sha256 in matches, f"{name}, erased": facts.sha256 in blocked}
            )
            found.update(false=len(matches - {facts.sha256}), blocks=len(blocked - {facts.sha256}))
    print(f"Of {QUERIES} photos, among {len(stored)}: {dict(found)}")
    total = QUERIES * len(CHANGES)
    report("copies found", sum(found[name] for name in CHANGES) / total, "share", "all")
    report(f"false matches in {total:,} searches", found["false"], "photos", "none")


def make(data: Path, scratch: Path) -> None:
    """One real photo among a million made-up ones, which datasets take on in 20 equal steps.

    A version's record is that of a real, tiny model, with curves of full length.
    """
    shutil.rmtree(scratch / "large", ignore_errors=True)
    project = api.init_project(scratch / "large", name="shop")
    api.add_dataset(project, "seed", write_scenes(project.root / "scenes", 40))
    api.run(project, changes=["size=tiny", "pretrain.steps=10", "finetune.steps=10"])
    images = _make_images(project, measure(_photo(data).read_bytes()))
    ledger = Ledger.of(project)
    [real] = ledger.entries("version")
    for number in range(1, DATASETS + 1):
        _make_dataset(project, ledger, number, images[: len(images) * number // DATASETS])
    state = State()
    with ledger.locked():
        for number in range(2, VERSIONS + 1):
            ref = f"photos@{1 + (number - 1) * DATASETS // VERSIONS}"
            body = json.loads(real.text.replace("seed@1", ref)) | {"number": number}
            for stage in ("pretrain", "finetune"):
                body["provenance"][stage]["curve"] *= 100
            ledger.append("version", "shop", body | {"parent": "shop@1"})
            state = replace(state, live=number, earlier=list(range(2, number)))
            write_state(ledger, "local", "shop", state, "promote", version=number)


def speed(data: Path, scratch: Path) -> None:
    """Whole commands, with Python's start."""
    photo = str(_photo(data))
    commands = {
        "audit image, a million images and 1,000 versions": (["audit", "image", photo], 2),
        "audit model, 1,000 versions": (["audit", "model", "shop@500"], 1),
        "status, 1,000 versions": (["status"], 1),
    }
    for name, (arguments, target) in commands.items():
        command, times = [sys.executable, "-m", "vlops", "-C", scratch / "large", *arguments], []
        for _ in range(5):
            started = time.perf_counter()
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            times.append(time.perf_counter() - started)
        assert "shop@1000" in printed or "shop@500" in printed
        report(name, statistics.median(times), "s", f"under {target}")


def _photo(data: Path) -> Path:
    return min((data / "flickr8k/images").iterdir())


def _make_images(project: api.Project, photo: Facts) -> list[str]:
    rng, images = np.random.default_rng(0), []
    for number in range(SHARDS):
        rows = [
            photo._replace(sha256=rng.bytes(32).hex(), phash=phash, thumbnail=rng.bytes(768))
            for phash in rng.integers(-(2**63), 2**63 - 1, SHARD_IMAGES).tolist()
        ]
        rows[0] = rows[0] if number else photo
        table = shards.facts_table(rows)
        _write_index(project, number, table.append_column("offset", table["file_size"]))
        images += [facts.sha256 for facts in rows]
    return images


def _write_index(project: api.Project, name: object, table: pa.Table) -> None:
    (folder := shards.shard_folder(project)).mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file := folder / f"shard-{name}.parquet", use_dictionary=False)
    tracking.pointer(file).touch()


def _make_dataset(project: api.Project, ledger: Ledger, number: int, images: list[str]) -> None:
    manifest = read_json(api.open_dataset(project, "seed").manifest)
    manifest |= {"digest": f"{number:064}", "file": f"records-{number}.parquet"}
    dataset = Dataset.described(project, "photos", number, **manifest)
    write_json(dataset.manifest, manifest)
    lists = pa.ListArray.from_arrays(np.arange(len(images) + 1), pa.array(images))
    splits = pa.array(SPLITS).take(np.arange(len(images)) % len(SPLITS))
    pq.write_table(pa.table({"images": lists, "split": splits}), dataset.path)
    ledger.append("dataset", "photos", {"number": number, **manifest})
    started = time.perf_counter()
    holdings.index_file(dataset)
    print(f"Indexed {len(images):,} records in {time.perf_counter() - started:.2f} s")


def report(name: str, ours: float, unit: str, target: str) -> None:
    figures = {"ours": ours, "peer": None, "unit": unit, "ratio": None}
    record(f"audit: {name}", **figures, target=target, command=COMMAND)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recall, make, speed)}
    for name in sys.argv[3:] or parts:
        parts[name](Path(sys.argv[1]), Path(sys.argv[2]))
