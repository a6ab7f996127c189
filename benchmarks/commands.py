"""The commands that are run most often, timed whole, start-up included.

    python benchmarks/commands.py DATA

"Check and extract" is `vlops data add` and then `vlops run extract`, which runs the contracts, with
the default recipe at `small` on Flickr8k. Its photos have five captions each.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from measuring import Measured, timed_command
from results import record

from vlops.core.pretrained import locate
from vlops.core.recipes import read_models, resolve_recipe
from vlops.orchestration.init import init_project

PHOTOS = (1000, 5000)
# A few steps of the tiny model: what is timed with it is start-up and bookkeeping.
TINY = ("--set=size=tiny", "--set=pretrain.steps=2", "--set=finetune.steps=2")


def vlops(root: Path, *arguments: object, repeats: int = 1) -> Measured:
    """The median run of a command. Its memory is that of its largest process."""
    command = [sys.executable, "-m", "vlops", "-C", str(root), *map(str, arguments)]
    return sorted(timed_command(command) for _ in range(repeats))[repeats // 2]


def report(name: str, target: str, ours: Measured, peer: Measured | None = None) -> None:
    record(
        f"commands: {name}",
        ours=ours.seconds,
        peer=peer and peer.seconds,
        unit="s",
        ratio=peer and peer.seconds / ours.seconds,
        target=target,
        command="python benchmarks/commands.py DATA",
        ours_gib=ours.gib,
        peer_gib=peer and peer.gib,
    )


def add(root: Path, flickr: Path, numbers: range) -> Measured:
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

    def check_and_extract(numbers: range) -> Measured:
        steps = add(project.root, flickr, numbers), vlops(project.root, "run", "extract")
        return Measured(sum(one.seconds for one in steps), max(one.gib for one in steps), None)

    again, more = map(check_and_extract, (range(photos), range(photos, photos * 105 // 100)))
    report(f"check and extract 5% more photos, against the first {photos:,}", "10x", more, again)


def overheads(flickr: Path, scratch: Path) -> None:
    report("--help", "0.3", vlops(scratch, "--help", repeats=5))
    add(root := init_project(scratch / "tiny").root, flickr, range(50))
    vlops(root, "run", *TINY)
    report("a run with nothing to do", "2", vlops(root, "run", repeats=3))


def as_kfp_tasks(flickr: Path, scratch: Path, photos: int = 200) -> None:
    def extract(runner: str) -> Measured:
        add(root := init_project(scratch / runner / "small").root, flickr, range(photos))
        return vlops(root, "run", "extract", f"--on={runner}")

    name = f"validate and extract {photos} photos as KFP tasks, against a local run"
    report(name, "none", extract("kfp-local"), extract("local"))


if __name__ == "__main__":
    flickr8k = Path(sys.argv[1], "flickr8k").resolve()
    with tempfile.TemporaryDirectory() as folder:
        overheads(flickr8k, Path(folder))
        for count in PHOTOS:
            new_data(flickr8k, Path(folder), count)
        as_kfp_tasks(flickr8k, Path(folder))
