"""When `vlops watch` decides to retrain. test_loop.py does the training for real."""

from types import SimpleNamespace

import pytest
from release.bundles import MODEL, add_pictures, register
from release.shops import configure
from support import vlops_json

from vlops.core.errors import VlopsError
from vlops.ledger.chain import Ledger
from vlops.monitoring.watch import watch_once
from vlops.release.state import State, write_state


@pytest.fixture
def runs(shop, monkeypatch):
    """Makes a version live that fails in the dark, and lists the runs that are started."""
    started = []

    def run(project, model, on):
        started.append((model, on))
        return SimpleNamespace(versions=[])

    monkeypatch.setattr("vlops.orchestration.runs.run", run)
    register(shop, tasks=["vqa"], bias=(1, 0, 0))
    write_state(Ledger.of(shop), "local", MODEL, State(live=1), "promote", version=1)
    return started


def look(project):
    [decision] = watch_once(project)
    return decision.action, "; ".join(decision.reasons)


def test_enough_new_data_starts_one_run_and_then_a_cool_down(shop, runs):
    watch = {"new_records": 10, "run_on": "kfp-local"}
    configure(shop, local={"watch": watch})
    add_pictures(shop, 9, first_seed=2000, split="train")
    assert vlops_json("-C", shop.root, "watch", "--once")[0]["action"] == "none"
    add_pictures(shop, 1, first_seed=3000, split="train")
    assert look(shop) == ("retrain", "10 training records are new")
    assert "has been started" in look(shop)[1]
    add_pictures(shop, 1, first_seed=4000, split="train")
    assert "cooling down" in look(shop)[1]
    assert runs == [(MODEL, "kfp-local")]
    [trigger] = Ledger.of(shop).entries("trigger")
    assert trigger.body["reasons"] == ["10 training records are new"]

    configure(shop, local={"watch": watch | {"cool_down_hours": 0}})
    assert [look(shop)[0] for _ in range(2)] == ["retrain", "wait"]
    register(shop)
    assert look(shop) == ("none", "")


@pytest.mark.parametrize(
    ("light", "split", "action"),
    [(1, "train", "none"), (0.2, "train", "retrain"), (0.2, "test", "ask for labels")],
)
def test_a_worse_score_on_new_labels(shop, runs, light, split, action):
    add_pictures(shop, 45, first_seed=2000, light=light, split=split)
    reason = "vqa accuracy is 0.333 on new labels, from 1.000" if light < 1 else ""
    assert look(shop) == (action, reason)


def test_a_run_that_fails_is_reported_and_not_repeated(shop, runs, monkeypatch):
    def fail(*_, **__):
        raise VlopsError("A contract failed.")

    monkeypatch.setattr("vlops.orchestration.runs.run", fail)
    configure(shop, local={"watch": {"new_records": 1, "cool_down_hours": 0}})
    add_pictures(shop, 1, first_seed=2000, split="train")
    assert look(shop) == ("error", "A contract failed.")
    assert look(shop)[0] == "wait"


def test_a_prometheus_that_is_down_stops_no_other_trigger(shop, runs):
    configure(shop, local={"prometheus": "http://127.0.0.1:1", "watch": {"new_records": 1}})
    add_pictures(shop, 1, first_seed=2000, split="train")
    assert look(shop)[0] == "retrain"
