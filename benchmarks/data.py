"""Import and checks, against CleanVision's default checks on the same photos.

    python benchmarks/data.py DATA_FOLDER

Both run as commands, start-up included, on all the photos in the folder.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from results import record

from vlops.orchestration.init import init_project

PEER = """
import json, sys, cleanvision
photos = [json.loads(line)["image"] for line in open(sys.argv[1])]
cleanvision.Imagelab(filepaths=photos).find_issues()
"""


def seconds(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - started


def main(data: Path, scratch: Path) -> None:
    photos = sorted(data.glob("*/images/*.jpg"))
    for photo in photos:
        photo.read_bytes()  # So that neither side waits for the disk.
    labels = scratch / "labels.jsonl"
    rows = ({"image": str(photo), "caption": f"photo {photo.stem}"} for photo in photos)
    labels.write_text("\n".join(map(json.dumps, rows)))
    root = init_project(scratch / "project").root
    ours = seconds("-m", "vlops", "-C", root, "data", "add", "photos", labels, "--images", data)
    peer = seconds("-c", PEER, labels)
    record(
        f"data add, with checks and report, against CleanVision ({len(photos):,} photos)",
        ours=len(photos) / ours,
        peer=len(photos) / peer,
        unit="photos/s",
        ratio=peer / ours,
        target="3x",
        command="python benchmarks/data.py DATA",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
