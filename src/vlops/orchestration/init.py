"""Making a new project."""

import re
import shutil
import subprocess
from pathlib import Path

from vlops.core.errors import UsageError, unknown
from vlops.core.project import TEMPLATE, Project
from vlops.core.settings import check_name, parse_yaml

DVC_CONFIG = """\
[core]
    remote = folder
    analytics = false
    check_update = false
['remote "folder"']
    url = ../.vlops/remote
"""
IGNORED = {
    ".gitignore": ("/.vlops/", "/runs/", "__pycache__/"),
    ".dvc/.gitignore": ("/config.local", "/tmp", "/cache"),
    ".dvcignore": ("/.vlops/", "__pycache__/", ".partial-*"),
}


def init_project(folder: Path | str, recipe: str = "albef", name: str | None = None) -> Project:
    """Make a project with one model, which is named after the folder unless `name` is given."""
    root = Path(folder).resolve()
    recipes = [path.stem for path in (TEMPLATE / "models").glob("*.yaml")]
    if recipe not in recipes:
        raise unknown("recipe", recipe, recipes)
    plain_name = "-".join(re.findall(r"[a-z0-9]+", root.name.lower()))[:63]
    name = check_name("model", name or plain_name or "model")
    if all((root / part).exists() for part in ("params.yaml", ".dvc", "data_contracts")):
        return Project(root)
    sources = [path for path in TEMPLATE.iterdir() if path.exists()]
    if taken := [n for n in (".dvc", *(s.name for s in sources)) if (root / n).exists()]:
        raise UsageError(f"{root} already has {', '.join(taken)}. Choose another folder.")

    root.mkdir(parents=True, exist_ok=True)
    # Outside any repository git exits with 128, and for an ignored folder with 0.
    ignored = subprocess.run(["git", "check-ignore", "-q", "."], cwd=root, capture_output=True)
    if ignored.returncode != 1:
        subprocess.run(["git", "init", "-q"], cwd=root, capture_output=True, check=True)
    (root / ".dvc").mkdir()
    (root / ".dvc" / "config").write_text(DVC_CONFIG)
    for file, patterns in IGNORED.items():
        with (root / file).open("a") as ignore_file:
            ignore_file.write("".join(f"\n{pattern}" for pattern in patterns) + "\n")
    for source in sources:
        if source.is_dir():
            shutil.copytree(
                source, root / source.name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(source, root / source.name)
    params = (root / "params.yaml").read_text()
    key = name if parse_yaml(name, "name") == name else repr(name)
    params = params.replace("  example:", f"  {key}:")
    (root / "params.yaml").write_text(params.replace("recipe: albef", f"recipe: {recipe}"))
    return Project(root)
