"""How imports scale: with photos, with records, and when little is new.

    python benchmarks/data_scale.py DATA_FOLDER SCRATCH_FOLDER [photos|linear|records|search]...

`photos` makes 105,000 different photos in the scratch folder (6 GB with the projects) by turning,
mirroring and inverting those of Flickr8k. `linear` and `records` need them.
"""

import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from measuring import timed, timed_command
from PIL import Image, ImageOps
from results import record

from vlops.core.project import Project
from vlops.data import shards, tracking
from vlops.data.facts import measure
from vlops.orchestration.init import init_project

COMMAND = "python benchmarks/data_scale.py DATA SCRATCH"
PHOTOS = 100_000


def photos(data: Path, scratch: Path) -> None:
    originals = sorted((data / "flickr8k/images").iterdir())
    (scratch / "images").mkdir(parents=True, exist_ok=True)

    def vary(number: int) -> None:
        upright = Image.open(originals[number]).convert("RGB")
        turned = [upright, *map(upright.transpose, Image.Transpose)]
        numbers = range(number, PHOTOS * 105 // 100, len(originals))
        for n, image in zip(numbers, [*turned, *map(ImageOps.invert, turned)], strict=False):
            image.save(scratch / f"images/{n}.jpg", quality=85)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(vary, range(len(originals))))


def linear(data: Path, scratch: Path) -> None:
    tenth, _ = add(fresh(scratch), labels(data, scratch, range(PHOTOS // 10), 1))
    whole, _ = add(root := fresh(scratch), labels(data, scratch, range(PHOTOS), 1))
    more, _ = add(root, labels(data, scratch, range(PHOTOS, PHOTOS * 105 // 100), 1))
    report("100,000 photos, against 10 times 10,000", whole, 10 * tenth, "s", "linear")
    report("5% more photos, against the first 100,000", more, whole, "s", "10x")


def records(data: Path, scratch: Path) -> None:
    elapsed, memory = add(fresh(scratch), labels(data, scratch, range(PHOTOS // 2), 20))
    report("a million records on 50,000 photos, peak memory", memory, None, "GiB", "under 2")
    print(f"It took {elapsed:.0f} s.")


def search(data: Path, scratch: Path) -> None:
    """The index is of 400 shards with made-up hashes, and the photo that is sought is in one."""
    photo = next((data / "flickr8k/images").iterdir()).read_bytes()
    project, facts, rng = Project(fresh(scratch)), measure(photo), np.random.default_rng(0)
    (folder := shards.shard_folder(project)).mkdir(parents=True)
    for number in range(400):
        hashes = rng.integers(-(2**63), 2**63 - 1, 2500).tolist()
        rows = [
            facts._replace(sha256=rng.bytes(32).hex(), phash=phash, thumbnail=rng.bytes(768))
            for phash in hashes
        ]
        index = shards.facts_table([facts] * (number == 0) + rows)
        index = index.append_column("offset", index["file_size"])
        pq.write_table(index, file := folder / f"{number}.parquet", use_dictionary=False)
        tracking.pointer(file).touch()
    elapsed, _, copies = timed(lambda: shards.ImageStore(project).copies_of(photo))
    assert copies == [facts.sha256]
    report("finding a photo's copies among a million", elapsed, None, "s", "about 1")


def fresh(scratch: Path) -> Path:
    shutil.rmtree(scratch / "project", ignore_errors=True)
    return init_project(scratch / "project").root


def labels(data: Path, scratch: Path, numbers: Iterable[int], captions_each: int) -> Path:
    lines = (data / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
    captions = itertools.cycle(line.partition("\t")[2] for line in lines)
    with (scratch / "labels.jsonl").open("w") as file:
        for number, _ in itertools.product(numbers, range(captions_each)):
            print(
                json.dumps({"image": f"images/{number}.jpg", "caption": next(captions)}), file=file
            )
    return scratch / "labels.jsonl"


def add(root: Path, file: Path) -> tuple[float, float]:
    """The seconds and GiB that the command takes, with its checks and report."""
    command = [sys.executable, "-m", "vlops", "-C", root, "data", "add", "photos", file]
    return timed_command(command)[:2]


def report(name: str, ours: float, peer: float | None, unit: str, target: str) -> None:
    ratio = peer and peer / ours
    record(
        f"data: {name}",
        ours=ours,
        peer=peer,
        unit=unit,
        ratio=ratio,
        target=target,
        command=COMMAND,
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (photos, linear, records, search)}
    for name in sys.argv[3:] or parts:
        parts[name](Path(sys.argv[1]), Path(sys.argv[2]))
