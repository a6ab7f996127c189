"""Training a version again, from the ledger's record of it, in a project of its own."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ruamel.yaml import YAML

from vlops.audit.comparison import changes, conditions
from vlops.audit.lineage import TRAINING, pretrained
from vlops.core.errors import UsageError, VlopsError
from vlops.core.files import atomic, digest_of, file_digests, read_json, require_space
from vlops.core.project import Project
from vlops.data import shards, tracking
from vlops.data.datasets import open_dataset
from vlops.data.holdings import splits_holding
from vlops.ledger.chain import Ledger
from vlops.ledger.takedowns import tombstones
from vlops.ledger.versions import Version, ancestry, find_version
from vlops.orchestration.init import init_project
from vlops.orchestration.plans import stage_folder
from vlops.orchestration.runs import run
from vlops.orchestration.stages import PROVENANCE

RECIPE = "reproduced"
# Names the bundle that a folder reproduces, once the folder is ready to run.
MARK = ".vlops/reproduces"


@dataclass(frozen=True)
class Reproduction:
    version: str
    folder: Path
    # The digests of the version's checkpoint, and of the new one.
    expected: str
    obtained: str
    # The images of its training data that have been taken down since.
    erased: list[str]
    # By dotted path, the code, libraries and devices that were not as they had been.
    changed: dict[str, tuple[Any, Any]]

    @property
    def same(self) -> bool:
        return self.expected == self.obtained


def reproductions(project: Project) -> Path:
    """Their default home, where `takedown` and `gc` can reach them."""
    return project.state / "reproductions"


def reproduce_version(project: Project, ref: str, folder: Path | None = None) -> Reproduction:
    """Restore the version's data and settings, and train. A second call resumes the first."""
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    folder = (folder or reproductions(project) / version.ref).resolve()
    data = [open_dataset(project, ref) for ref in version.trained_on]
    erased = [i for i in tombstones(ledger) if any("train" in splits_holding(d, [i]) for d in data)]
    if not (folder / MARK).is_file() or (folder / MARK).read_text() != version.bundle:
        if folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty. Name a new folder with --into.")
        with atomic(folder) as draft:
            _restore(project, ledger, version, draft)

    copy, then, now = Project(folder), {}, {}
    finetuned = version.provenance["finetune"]
    for stage in TRAINING:
        recorded = version.provenance[stage]
        with patch.dict(os.environ, VLOPS_LEDGER=""):
            # Features are extracted on the way to pretraining, even if that has nothing to do.
            os.environ |= _as_on(recorded if "device" in recorded else finetuned)
            run(copy, stage)
        again = read_json(stage_folder(copy, version.model, stage) / PROVENANCE)
        then[stage], now[stage] = conditions(recorded), conditions(again)
    obtained = digest_of(file_digests(stage_folder(copy, version.model, "finetune") / "checkpoint"))
    return Reproduction(
        version.ref, folder, version.checkpoint, obtained, erased, changes(then, now)
    )


def _as_on(recorded: dict[str, Any]) -> dict[str, str]:
    """The variables that make a stage compute as it did. A GPU's bf16 was not always recorded."""
    bf16 = recorded.get("bf16", recorded.get("device") == "cuda")
    variables = {"VLOPS_FLOAT32": "0" if bf16 else "1"}
    if recorded.get("device") == "cpu":
        variables["OMP_NUM_THREADS"] = str(recorded["threads"])
        variables["VLOPS_PROCESSES"] = str(recorded["processes"])
    return variables


def _restore(project: Project, ledger: Ledger, version: Version, folder: Path) -> None:
    """The copy has a ledger and a remote of its own, so nothing is reused or disturbed."""
    _, *parents = line = ancestry(ledger, version)
    # The ancestors' data is needed to check that no test image was ever trained on.
    digests = {ref: d for one in line for some in one.datasets.values() for ref, d in some.items()}
    copy = init_project(folder, name=version.model)
    shutil.rmtree(folder / "data_contracts")
    shutil.copytree(project.root / "data_contracts", folder / "data_contracts")
    _write_settings(copy, version)
    for name in pretrained(version):
        if (project.root / name).is_dir() and not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(project.root / name)
    _copy_data(project, copy, digests)
    for parent in parents[:1]:
        with copy.store.writing(parent.checkpoint_key) as draft:
            shutil.copytree(project.store.fetch(parent.checkpoint_key), draft)
    needed = {("dataset", ref) for ref in digests} | {("version", v.ref) for v in parents}

    with patch.dict(os.environ, VLOPS_LEDGER=""):
        own_ledger = Ledger.of(copy)
    for entry in ledger.entries():
        ref = f"{entry.subject}@{entry.body.get('number')}"
        if entry.kind == "takedown" or (entry.kind, ref) in needed:
            own_ledger.append(entry.kind, entry.subject, entry.body)
    (folder / MARK).write_text(version.bundle)


def _write_settings(copy: Project, version: Version) -> None:
    """One recipe with every value written out, and every name pinned."""
    stages = version.provenance
    recipe = stages["register"]["plan"]["recipe"] | {
        **{stage: stages[stage]["plan"]["phases"] for stage in TRAINING},
        "evaluate": stages["validate"]["plan"]["scored_on"],
        "revisions": pretrained(version),
        "sizes": {"small": {}},
    }
    YAML().dump(recipe, copy.root / "models" / f"{RECIPE}.yaml")
    YAML().dump({"models": {version.model: {"recipe": RECIPE}}}, copy.root / "params.yaml")


def _copy_data(project: Project, copy: Project, digests: dict[str, str]) -> None:
    datasets = [open_dataset(project, ref) for ref in digests]
    for dataset in datasets:
        if dataset.digest != digests[dataset.ref]:
            raise VlopsError(f"{dataset.manifest} has been altered. Restore it with git.")
    store = shards.ImageStore(project)
    images = set().union(*(dataset.images() for dataset in datasets))
    tracking.fetch(project, indexes := shards.shard_indexes(project))
    stored = (one for index in indexes for one in shards.read_facts(index))
    facts = [one for one in stored if one.sha256 in images]
    require_space(copy.root, 2 * sum(one.file_size for one in facts), "Copying the images")
    copy.state.mkdir(exist_ok=True)
    written = shards.write_shards(copy.state, facts, store.read)
    tracking.install(copy, dict.fromkeys(written, shards.shard_folder(copy)))
    for dataset in datasets:
        home = copy.root / dataset.path.parent.relative_to(project.root)
        tracking.install(copy, {Path(shutil.copy(dataset.path, copy.state)): home})
        shutil.copy(dataset.manifest, home)
    shutil.copy(project.root / "datasets/.gitignore", copy.root / "datasets")
