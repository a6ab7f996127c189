"""Store a small project as this release writes it. Do so when a format changes, and keep the old.

cd tests && python -m audit.store_project
"""

import os
import tarfile
import tempfile
from pathlib import Path

from audit.histories import new_shop, original

from vlops import __version__, api

STORED = Path(__file__).with_name("stored")
LEFT_OUT = {".git", "tmp", "__pycache__", "components", "pipelines", "infra"}


def main():
    os.environ["VLOPS_ACTOR"] = "ann"
    with tempfile.TemporaryDirectory() as folder:
        project = new_shop(Path(folder, "shop"), working=True)
        (photo := Path(folder, "photo.png")).write_bytes(original(4))
        api.take_down(project, photo, apply=True)
        api.run_gate(project, "shop@3")
        STORED.mkdir(exist_ok=True)
        with tarfile.open(STORED / f"{__version__}.tar.xz", "w:xz") as archive:
            archive.add(project.root, "shop", filter=_wanted)


def _wanted(member):
    return None if Path(member.name).name in LEFT_OUT else member


if __name__ == "__main__":
    main()
