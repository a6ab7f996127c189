"""One model for three tasks on real data: python benchmarks/unit.py DATA PROJECT

DATA holds `coco/`, `visual7w/` and `flickr8k/`. What is up to date in PROJECT is reused.
"""

import subprocess
import sys
from pathlib import Path

from building import add_rows
from nlx import hypotheses
from visual7w import add_questions

from vlops import api
from vlops.core.files import read_json

UNIT = {
    "recipe": "unit",
    "tasks": ["detection", "choice", "entailment"],
    "finetune": {"data": ["coco", "v7w", "nli"]},
}


def add_data(project: api.Project, data: Path) -> None:
    add_questions(project.root, data)
    add_rows(project, "nli", hypotheses(data / "flickr8k"), data / "flickr8k/images")
    # The usual tenth of so few photos would be too few to score.
    instances, lists = data / "coco/instances.json", []
    photos = sorted(image["file_name"] for image in read_json(instances)["images"])
    for split, turns in (("test", {0, 4}), ("val", {1}), ("train", {2, 3, 5, 6, 7})):
        file = project.root / f"coco-{split}.txt"
        file.write_text("\n".join(name for n, name in enumerate(photos) if n % 8 in turns))
        lists.append(f"--split-list={file}")
    command = [sys.executable, "-m", "vlops", "-C", project.root, "data", "add", "coco"]
    subprocess.run([*command, instances, *lists, "--repair-splits"], check=True)
