import numpy as np
import pytest
from release.bundles import MODEL, add_pictures, register
from release.shops import configure
from support import vlops

from vlops.core.errors import InconclusiveError, RefusedError, UsageError, VlopsError
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version
from vlops.release.compatibility import breaking_changes
from vlops.release.gate import run_gate, standing_verdict
from vlops.release.promotion import promote, promote_unattended
from vlops.release.rules import Column, Judge
from vlops.release.settings import Gate
from vlops.release.state import State, write_state
from vlops.serving.bundle import Golden, Manifest

NO_BLUE = {"bias": (0, 0, -9)}
SIGHTLESS = {"bias": (9, 0, 0)}


def set_state(project, **state):
    write_state(
        Ledger.of(project), "local", MODEL, State(**state), "promote", version=state["live"]
    )


def gate(project, **settings):
    configure(project, local={"gate": settings})


def failures(verdict):
    return {(c.rule, c.metric, c.slice, c.against) for c in verdict.checks if c.outcome == "fail"}


def test_a_first_version_must_beat_its_blind_control(shop):
    assert run_gate(shop, register(shop)).outcome == "pass"
    verdict = run_gate(shop, register(shop, **SIGHTLESS))
    [check] = [check for check in verdict.checks if check.metric == "accuracy"]
    assert (check.against, check.outcome) == ("blind", "inconclusive")
    assert check.value == check.baseline == pytest.approx(1 / 3)
    with pytest.raises(InconclusiveError):
        promote(shop, verdict.ref)


def test_a_worse_version_fails_and_the_report_says_where(shop):
    live, worse = register(shop), register(shop, **NO_BLUE)
    set_state(shop, live=1)
    output = vlops("-C", shop.root, "gate", worse, expect=3).stdout
    verdict = standing_verdict(shop, find_version(Ledger.of(shop), worse), "local")
    assert failures(verdict) == {
        ("loses_at_most", "accuracy", None, live),
        ("no_clear_loss", "accuracy", "blue", live),
    }
    assert verdict.report in output
    assert "vqa accuracy: 0.667 on 210 records\n" in output
    assert max(len(line) for line in output.splitlines() if "Report:" not in line) <= 80
    page = (shop.root / verdict.report).read_text()
    assert f"Worse than {live}" in page and "vqa accuracy [blue]" in page and "Better" not in page
    with pytest.raises(RefusedError, match="failed the gate"):
        promote(shop, worse)
    with pytest.raises(UsageError, match="needs a reason"):
        promote(shop, worse, waiver=" ")


def test_a_version_is_also_held_to_the_best_earlier_one(shop):
    best, _, new = register(shop), register(shop, **NO_BLUE), register(shop, **NO_BLUE)
    set_state(shop, live=2, earlier=[1])
    assert failures(run_gate(shop, new)) == {("loses_at_most", "accuracy", None, best)}


@pytest.mark.parametrize(
    ("rule", "outcome"),
    [
        ({"rule": "floor", "task": "vqa", "value": 0.9}, "pass"),
        ({"rule": "floor", "task": "vqa", "value": 0.999}, "inconclusive"),
        ({"rule": "floor", "value": 2, "model": "original-shop"}, "pass"),
        ({"rule": "improves", "metric": "accuracy"}, "pass"),
        ({"rule": "improves", "metric": "accuracy", "value": 0.5}, "fail"),
        ({"rule": "improves", "metric": "accuracy", "slice": "red"}, "inconclusive"),
        ({"rule": "floor", "value": 0.1, "slice": "absent"}, "inconclusive"),
        ({"rule": "latency", "value": 60_000}, "pass"),
        ({"rule": "latency", "value": 0.001}, "fail"),
    ],
)
def test_rules(shop, rule, outcome):
    register(shop, **NO_BLUE)
    set_state(shop, live=1)
    gate(shop, rules=[rule])
    assert run_gate(shop, register(shop)).outcome == outcome


@pytest.mark.parametrize(
    ("key", "name"), [("metric", "accuracy"), ("task", "vqa"), ("model", MODEL)]
)
def test_a_misspelt_name_is_a_usage_error(shop, key, name):
    gate(shop, rules=[{"rule": "floor", key: name[:-1], "value": 0.5}])
    with pytest.raises(UsageError, match=f"Did you mean '{name}'"):
        run_gate(shop, register(shop))


def test_a_slice_of_three_is_inconclusive_and_says_what_would_settle_it(shop):
    add_pictures(shop, 3, first_seed=2000, split="test", tags=["<b>night"])
    gate(shop, rules=[{"rule": "floor", "task": "vqa", "value": 0.2, "slice": "<b>night"}])
    verdict = run_gate(shop, register(shop))
    assert (verdict.outcome, verdict.more_examples) == ("inconclusive", 27)
    assert "&lt;b&gt;night" in (shop.root / verdict.report).read_text()


def test_a_collapse_on_a_small_slice_that_no_rule_names_does_not_pass(shop):
    add_pictures(shop, 24, first_seed=2000, light=0.2, split="test", tags=["night"])
    register(shop)
    set_state(shop, live=1)
    gate(shop, margin=0.15)
    verdict = run_gate(shop, register(shop, bias=(1, 0, 0)))
    stopped = [(c.rule, c.slice, c.outcome) for c in verdict.checks if c.outcome != "pass"]
    assert stopped == [("no_clear_loss", "night", "inconclusive")]


@pytest.mark.parametrize("fault", ["nan", "load", "run"])
def test_a_bundle_that_cannot_answer_fails(shop, fault):
    assert failures(run_gate(shop, register(shop, fault=fault))) == {("runs", None, None, None)}


@pytest.mark.parametrize(
    "tasks", [(["retrieval", "vqa"], ["vqa"]), (["vqa"], ["retrieval", "vqa"])]
)
def test_a_change_that_breaks_callers_fails(shop, tasks):
    live, new = (register(shop, tasks=some) for some in tasks)
    set_state(shop, live=1)
    verdict = run_gate(shop, new)
    assert failures(verdict) == {("compatible", None, None, live)}
    assert "loses_at_most" in {check.rule for check in verdict.checks}


def manifest(size=3, **labels):
    golden = Golden(task="retrieval", text="a", result={"image_embeddings": [[0.5] * size]})
    tasks = ["retrieval", *labels]
    return Manifest(tasks=tasks, labels=labels, image_size=8, max_tokens=8, golden=[golden])


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        ({"size": 4}, ["embeddings would have 4 numbers, and callers store 3"]),
        ({"entailment": ["shoe", "hat"]}, ["entailment would never say 'bag'"]),
        ({"entailment": ["shoe", "hat", "bag"], "vqa": ["red"]}, []),
        ({"open_detection": ["cat"]}, []),
    ],
)
def test_another_embedding_size_or_a_dropped_label_breaks_callers(change, breaks):
    live = {"entailment": ["bag", "shoe"], "vqa": ["red", "puce"], "open_detection": ["dog"]}
    assert list(breaking_changes(manifest(**live), manifest(**live | change))) == breaks


def test_an_unreadable_live_version_gives_no_verdict(shop):
    live, new = register(shop), register(shop)
    set_state(shop, live=1)
    shop.store.remove(find_version(Ledger.of(shop), live).bundle_key)
    with pytest.raises(VlopsError, match=f"{live} cannot be read") as error:
        run_gate(shop, new)
    assert error.value.exit_code == 1 and not Ledger.of(shop).entries("gate")


def test_test_data_that_an_ancestor_trained_on_is_refused(shop):
    add_pictures(shop, 3, first_seed=2000, name="early", split="train")
    parent = register(shop, trained_on="early")
    add_pictures(shop, 3, first_seed=3000, name="early", replace=True, split="train")
    add_pictures(shop, 3, first_seed=2000, split="test")
    assert run_gate(shop, register(shop)).outcome == "pass"
    with pytest.raises(RefusedError, match=f"3 of the test images.*early@1, which {parent}"):
        run_gate(shop, register(shop, parent=parent))


@pytest.mark.parametrize(
    "event",
    [
        lambda shop: set_state(shop, live=1),
        lambda shop: gate(shop, margin=0.5),
        lambda shop: add_pictures(shop, 1, first_seed=2000, split="test"),
    ],
    ids=["live version", "rules", "test set"],
)
def test_a_verdict_lapses(shop, event):
    _, new = register(shop), register(shop)
    run_gate(shop, new)
    event(shop)
    with pytest.raises(RefusedError, match="has lapsed"):
        promote(shop, new)


def test_new_training_data_leaves_a_verdict_standing(shop):
    verdict = run_gate(shop, register(shop))
    add_pictures(shop, 1, first_seed=2000, split="train")
    assert standing_verdict(shop, find_version(Ledger.of(shop), MODEL), "local") == verdict


@pytest.mark.parametrize(
    ("automatic", "state", "reason"),
    [
        (False, {}, "does not have `automatic: true`"),
        (True, {"paused": True}, "paused"),
        (True, {"barred": [2]}, "withdrawn"),
        (True, {"live": 3}, "a newer version"),
    ],
)
def test_nothing_is_promoted_unattended_unless_it_is_allowed(shop, automatic, state, reason):
    refs = [register(shop) for _ in range(3)]
    configure(shop, local={"automatic": automatic})
    set_state(shop, **{"live": 1} | state)
    result = promote_unattended(shop, refs[1], "local")
    assert reason in result.skipped and not result.verdict and not result.release


def test_a_task_with_no_test_labels_is_inconclusive_unless_its_embeddings_were_tested():
    perfect = Column(np.ones(50), np.zeros(50), np.arange(50), [[]] * 50)
    scores = {("retrieval", "text_to_image_r1"): perfect}
    checks = Judge(Gate(), MODEL, ["retrieval", "zero_shot", "vqa"], scores, {}, None, {}).checks()
    assert [(c.rule, c.task) for c in checks if c.outcome != "pass"] == [("has_labels", "vqa")]


@pytest.mark.parametrize(
    ("metric", "value", "message"), [("bleu_4", 0.2, "Use cider_d"), ("cider_d", 65, "write 0.65")]
)
def test_a_rule_that_could_not_be_judged_as_it_was_meant_is_refused(metric, value, message):
    scores = {
        ("captioning", "cider_d"): Column(np.ones(50), np.zeros(50), np.arange(50), [[]] * 50),
        ("captioning", "bleu_4"): Column(np.ones(1), np.zeros(1), np.array([""]), [[]]),
    }
    gate = Gate(rules=[{"rule": "floor", "metric": metric, "value": value}])
    with pytest.raises(UsageError, match=message):
        Judge(gate, MODEL, ["captioning"], scores, {}, None, {}).checks()
