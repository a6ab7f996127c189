import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from services import free_port
from support import vlops
from training.ranked import STILL, compared, fit

from vlops.core.files import read_json
from vlops.data.importing import add_dataset
from vlops.data.scenes import write_scenes
from vlops.orchestration.init import init_project
from vlops.orchestration.stages import run_stage


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    project = init_project(tmp_path_factory.mktemp("ranks") / "shop")
    add_dataset(project, "photos", write_scenes(project.root / "scenes", 40))
    return project


@pytest.fixture(scope="module")
def alone(shop):
    return compared(shop)


def two_launchers(*arguments):
    """Their exit codes. They are set up by variables alone, as Kubeflow Trainer does it."""
    variables = os.environ | {
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": "1",
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    script = Path(__file__).with_name("ranked.py")
    command = [sys.executable, "-m", "torch.distributed.run", script, *arguments]
    launchers = [subprocess.Popen(command, env=variables | {"PET_NODE_RANK": n}) for n in "01"]
    return [launcher.wait() for launcher in launchers]


def test_micro_batches_give_the_gradients_of_whole_ones(shop, alone):
    assert {"pretrain loss masked_language", "finetune loss val answering"} <= set(alone)
    torch.testing.assert_close(compared(shop, micro_batch_size=3), alone, atol=1e-5, rtol=1e-5)


def test_micro_batches_leave_batch_norm_its_whole_batch(shop):
    def losses_and_statistics(**options):
        results = fit(shop, "test_resnet", "pretrain", **STILL, **options)
        return {name: value for name, value in results.items() if "gradient" not in name}

    split, whole = losses_and_statistics(micro_batch_size=3), losses_and_statistics()
    torch.testing.assert_close(split, whole, atol=1e-5, rtol=1e-5)


def test_two_ranks_give_the_results_of_one_and_outlast_a_kill(shop, alone, tmp_path):
    assert two_launchers(shop.root, tmp_path) == [1, 1]
    torch.testing.assert_close(load_file(tmp_path / "compared"), alone, atol=1e-5, rtol=1e-5)

    assert two_launchers(shop.root, tmp_path) == [0, 0]
    unbroken, resumed = (load_file(tmp_path / name) for name in ("unbroken", "resumed"))
    assert len(resumed) < len(unbroken)  # It has the gradients of fewer steps.
    assert all(torch.equal(resumed[k], unbroken[k]) for k in unbroken if "gradient" not in k)


def test_stages_start_their_own_processes(shop, monkeypatch):
    model = {"recipe": "albef", "size": "tiny", "vision": {"image_size": 32}}
    model["pretrain"] = {"steps": 2, "batch_size": 8}
    (shop.root / "params.yaml").write_text(json.dumps({"models": {"shop": model}}))
    monkeypatch.setenv("VLOPS_PROCESSES", "2")
    run_stage(shop, "plan", "shop")
    for stage in ("extract", "pretrain"):
        vlops("-C", shop.root, "stage", stage, "shop")
    extracted = read_json(shop.root / "runs/shop/extract/provenance.json")
    shards = shop.store.folder.glob(f"features/{extracted['encoder']}/*/images.json")
    sizes = [len(read_json(shard)) for shard in shards]
    assert len(sizes) == 2 and sum(sizes) == extracted["images"]["pretrain"]
    assert read_json(shop.root / "runs/shop/pretrain/provenance.json")["processes"] == 2
