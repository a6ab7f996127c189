import os

import pytest
from audit.histories import deliver, original
from support import vlops

from vlops import api
from vlops.audit import reproduction
from vlops.core.files import write_json
from vlops.core.project import Project
from vlops.core.recipes import read_models
from vlops.data.shards import ImageStore
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import add_version, find_version
from vlops.orchestration.plans import make_plans, stage_folder


def test_a_version_is_trained_again_to_the_same_weights_after_everything_has_moved_on(
    trained, monkeypatch
):
    # It was trained in float32, which is not what a CPU with bf16 would now choose.
    monkeypatch.delenv("VLOPS_FLOAT32")
    deliver(trained, "photos", [(original(0), "train")], replace=True)
    (trained.root / "models/albef.yaml").unlink()
    (trained.root / "params.yaml").write_text("models: {}")
    entries = Ledger.of(trained).entries()
    assert "The weights are the same" in vlops("-C", trained.root, "reproduce", "shop@1").stdout
    assert Ledger.of(trained).entries() == entries


def test_a_child_is_restored_with_its_parent_and_an_erased_photo_is_named(trained, monkeypatch):
    ledger = Ledger.of(trained)
    parent = find_version(ledger, "shop@1")
    recorded = {name: getattr(parent, name) for name in ("datasets", "scores", "provenance")}
    recorded["provenance"]["register"]["plan"]["recipe"]["from"] = "shop@1"
    more = deliver(trained, "more", [(original(0), "train"), (original(1), "test")])
    recorded["datasets"] = {stage: {more.ref: more.digest} for stage in parent.datasets}
    recorded["provenance"]["validate"]["plan"]["scored_on"]["data"] = [more.ref]
    for stage in ("pretrain", "finetune"):
        recorded["provenance"][stage]["plan"]["phases"][0]["data"] = [more.ref]
    # As if it had been fine-tuned in bf16, and pretraining had had nothing to do.
    recorded["provenance"]["finetune"]["bf16"] = True
    del recorded["provenance"]["pretrain"]["device"]
    add_version(ledger, "shop", "child", checkpoint="child", parent="shop@1", **recorded)
    erased = min(more.images("train"))
    api.take_down(trained, erased, apply=True)

    def only_plan(copy, stage):
        assert os.environ["VLOPS_FLOAT32"] == "0"
        plan = make_plans(copy, "shop", read_models(copy)["shop"])[stage]
        facts = parent.provenance[stage] | {"plan": plan}
        write_json(stage_folder(copy, "shop", stage) / "provenance.json", facts)

    monkeypatch.setattr(reproduction, "run", only_plan)
    result = api.reproduce_version(trained, "shop@2")
    assert (result.erased, result.changed) == ([erased], {})
    copy = Project(result.folder)
    assert copy.store.fetch(parent.checkpoint_key).is_dir()
    assert erased not in ImageStore(copy).facts["sha256"].to_pylist()
    assert (
        api.open_dataset(copy, "photos@1").images() == api.open_dataset(trained, "photos").images()
    )


def test_a_folder_with_other_files_is_left_alone(shop):
    with pytest.raises(api.UsageError, match="not empty"):
        api.reproduce_version(shop, "shop@1", shop.root / "models")
