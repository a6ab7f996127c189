"""The commands that are run most often, timed whole, start-up included.

    python benchmarks/commands.py DATA

"Check and extract" is `vlops data add` and then `vlops run extract`, which runs the contracts, with
the default recipe at `small` on Flickr8k. Its photos have five captions each.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import results

from vlops.core.pretrained import locate
from vlops.core.recipes import read_models, resolve_recipe
from vlops.orchestration.init import init_project

record = partial(results.record, unit="s", command="python benchmarks/commands.py DATA")
PHOTOS = (1000, 7600)
# A few steps of the tiny model: what is timed with it is start-up and bookkeeping.
TINY = ("--set=size=tiny", "--set=pretrain.steps=2", "--set=finetune.steps=2")


def vlops(root: Path, *arguments: object, repeats: int = 1) -> float:
    """The median seconds that a command takes. Memory is that of its largest process."""
    command = [sys.executable, "-m", "vlops", "-C", str(root), *map(str, arguments)]
    seconds = []
    for _ in range(repeats):
        with tempfile.TemporaryFile("w+") as log:
            started = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
            seconds.append(time.perf_counter() - started)
            log.seek(0)
            assert status == 0, log.read()
    print(
        f"vlops {' '.join(command[5:8])}: {statistics.median(seconds):.2f} s, "
        f"{usage.ru_utime + usage.ru_stime:.2f} s of CPU time, {usage.ru_maxrss / 2**10:.0f} MiB"
    )
    return statistics.median(seconds)


def add(root: Path, flickr: Path, numbers: range) -> float:
    captions = defaultdict(list)
    for line in (flickr / "Flickr8k.token.txt").read_text().splitlines():
        name, _, caption = line.partition("\t")
        captions[name.partition("#")[0]].append(caption)
    photos = sorted((flickr / "images").iterdir())
    with (labels := root / "labels.jsonl").open("w") as file:
        for photo in (photos[number] for number in numbers):
            photo.read_bytes()  # So that nothing waits for the disk.
            for caption in captions[photo.name]:
                print(json.dumps({"image": photo.name, "caption": caption}), file=file)
    return vlops(root, "data", "add", "photos", labels, "--images", flickr / "images")


def new_data(flickr: Path, scratch: Path, photos: int) -> None:
    """Starting again is timed on the first delivery alone, which understates it by 5%."""
    project = init_project(scratch / str(photos) / "small")
    for name in resolve_recipe(project, "small", read_models(project)["small"]).checkpoints:
        locate(name, project.root)  # Downloads are not timed.
    again, more = (
        add(project.root, flickr, numbers) + vlops(project.root, "run", "extract")
        for numbers in (range(photos), range(photos, photos * 105 // 100))
    )
    name = f"commands: check and extract 5% more photos, against the first {photos:,}"
    record(name, ours=more, peer=again, ratio=again / more, target="10x")


def overheads(flickr: Path, scratch: Path) -> None:
    seconds = vlops(scratch, "--help", repeats=5)
    record("commands: --help", ours=seconds, peer=None, ratio=None, target="0.3")

    add(root := init_project(scratch / "tiny").root, flickr, range(50))
    vlops(root, "run", *TINY)
    seconds = vlops(root, "run", repeats=3)
    record("commands: a run with nothing to do", ours=seconds, peer=None, ratio=None, target="2")

    # `plan` and `validate` run each time, since a contract has changed.
    seconds_on = {}
    for runner in ("local", "kfp-local"):
        contract = root / "data_contracts/images.json"
        contract.write_text(contract.read_text() + "\n")
        seconds_on[runner] = vlops(root, "run", "validate", f"--on={runner}")
    ours, peer = seconds_on["kfp-local"], seconds_on["local"]
    name = "commands: plan and validate as KFP tasks, against the same stages run locally"
    record(name, ours=ours, peer=peer, ratio=peer / ours, target="none")


if __name__ == "__main__":
    flickr8k = Path(sys.argv[1], "flickr8k").resolve()
    with tempfile.TemporaryDirectory() as folder:
        overheads(flickr8k, Path(folder))
        for count in PHOTOS:
            new_data(flickr8k, Path(folder), count)
