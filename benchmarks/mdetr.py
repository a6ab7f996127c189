"""Phrase grounding on real photos, beside OWL-ViT: python benchmarks/mdetr.py DATA PROJECT

DATA holds `flickr8k/`. PROJECT is made if need be, and what is up to date in it is reused.
"""

import subprocess
import sys
from pathlib import Path

MDETR = {"recipe": "mdetr", "tasks": ["grounding"], "finetune": {"steps": 0}}


def add_phrases(project: Path, flickr: Path) -> None:
    lists = [f"--split-list={file}" for file in flickr.glob("Flickr_8k.*Images.txt")]
    command = [sys.executable, "-m", "vlops", "-C", project, "data", "add", "phrases"]
    options = [f"--images={flickr}/images", *lists, "--skip-rejected"]
    subprocess.run([*command, flickr / "entities", *options], check=True)
