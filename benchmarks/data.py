"""Import and checks, against CleanVision's default checks on the same photos.

    python benchmarks/data.py DATA_FOLDER

Both run as commands, start-up included, on all the photos in the folder.
"""

import json
import sys
import tempfile
from pathlib import Path

from measuring import timed_command
from results import record

from vlops.orchestration.init import init_project

PEER = """
import json, sys, cleanvision
photos = [json.loads(line)["image"] for line in open(sys.argv[1])]
cleanvision.Imagelab(filepaths=photos).find_issues()
"""


def main(data: Path, scratch: Path, count: int | None) -> None:
    photos = sorted(data.glob("*/images/*.jpg"))[:count]
    for photo in photos:
        photo.read_bytes()  # So that neither side waits for the disk.
    labels = scratch / "labels.jsonl"
    rows = ({"image": str(photo), "caption": f"photo {photo.stem}"} for photo in photos)
    labels.write_text("\n".join(map(json.dumps, rows)))
    root = init_project(scratch / "project").root
    add = ["-m", "vlops", "-C", root, "data", "add", "photos", labels, "--images", data]
    ours, peer = (timed_command([sys.executable, *words]) for words in (add, ["-c", PEER, labels]))
    record(
        f"data add, with checks and report, against CleanVision ({len(photos):,} photos)",
        ours=len(photos) / ours.seconds,
        peer=len(photos) / peer.seconds,
        unit="photos/s",
        ratio=peer.seconds / ours.seconds,
        target="3x",
        command="python benchmarks/data.py DATA",
        ours_gib=ours.gib,
        peer_gib=peer.gib,
    )


if __name__ == "__main__":
    for count in (500, None):
        with tempfile.TemporaryDirectory() as folder:
            main(Path(sys.argv[1]).resolve(), Path(folder), count)
