import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from release.bundles import MODEL, QUESTION, question, register
from release.shops import configure, new_shop
from release.traffic import Traffic, answering, monitored_triton
from services import eventually

from vlops.core.errors import InconclusiveError, RefusedError, VlopsError
from vlops.ledger.chain import Ledger
from vlops.monitoring.status import read_status
from vlops.release.canary import Figures
from vlops.release.changes import change
from vlops.release.prometheus import query
from vlops.release.promotion import promote
from vlops.release.rollback import rollback
from vlops.release.settings import Canary
from vlops.release.state import Trial, read_state
from vlops.serving.runtime import Request

PLAN = {"shares": [0.25, 0.5], "seconds": 1, "patience": 60, "min_requests": 20}
# So that a stall of the machine withdraws no good version.
PLAN |= {"max_slowdown": 100}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = new_shop(tmp_path_factory)
    with monitored_triton(project) as server:
        promote(project, register(project), waiver="a drill")
        eventually(lambda: query(server.deployment, "vlops_requests_total"))
        yield server


@pytest.fixture
def shop(server):
    configure(server.deployment.project, local={"canary": PLAN})
    return server.deployment.project


def state(project):
    return read_state(Ledger.of(project), "local", MODEL)


def test_a_good_version_advances_whatever_bad_input_clients_send(server, shop):
    [old], new = answering(shop), register(shop)
    with Traffic([server], 0.005) as good, Traffic([server]) as bad:
        bad.make = lambda number: Request("vqa", [b"not an image"], [QUESTION])
        promote(shop, new, waiver="a drill")
    assert not good.errors and set(good.answers) == {old, new}
    assert bad.errors.total() > 20
    assert answering(shop) == [new]
    steps = Ledger.of(shop).entries("release")[-1].body["canary"]
    assert [(step["share"], step["failed"]) for step in steps] == [(0.25, 0), (0.5, 0)]


def test_a_version_that_fails_on_real_requests_is_withdrawn_and_loses_none(server, shop):
    [old], new = answering(shop), register(shop, fault="word")
    with Traffic([server], 0.005) as traffic:
        traffic.make = lambda number: question(text=QUESTION if number % 3 else "boom")
        with pytest.raises(RefusedError, match="withdrawn and barred: it failed"):
            promote(shop, new, waiver="a drill")
    assert not traffic.errors and set(traffic.answers) == {old, new}
    assert state(shop).canary is None and f"{MODEL}@{state(shop).barred[-1]}" == new
    assert "boom" not in server.log.read_text()


def test_a_version_that_hangs_is_withdrawn_and_loses_no_request(server, shop):
    configure(shop, local={"canary": PLAN | {"timeout": 0.5}})
    [old], new = answering(shop), register(shop, fault="slow")
    with Traffic([server], 0.005) as traffic:
        traffic.make = lambda number: question(text="boom")
        with pytest.raises(RefusedError, match="withdrawn and barred: it failed"):
            promote(shop, new, waiver="a drill")
    assert not traffic.errors and set(traffic.answers) == {old}


def test_no_traffic_is_inconclusive(shop):
    configure(shop, local={"canary": PLAN | {"patience": 1.5}})
    before = state(shop)
    with pytest.raises(InconclusiveError, match="0 of 0 requests"):
        promote(shop, register(shop), waiver="a drill")
    assert state(shop) == before


def test_a_rollback_withdraws_the_canary_and_no_more(shop):
    [old], new, other = answering(shop), register(shop), register(shop)
    with ThreadPoolExecutor() as threads:
        promotion = threads.submit(promote, shop, new, waiver="a drill")
        eventually(lambda: state(shop).canary)
        with pytest.raises(RefusedError, match=f"{new} is on trial"):
            promote(shop, other, waiver="a drill")
        rollback(shop, MODEL)
        with pytest.raises(RefusedError, match="ended this canary"):
            promotion.result()
    rollback(shop, MODEL)
    assert answering(shop) == [old] and state(shop).paused


def test_a_canary_that_nobody_judges_ends_by_itself(shop):
    [old], number = answering(shop), int(register(shop).partition("@")[2])
    trial = Trial(number, 1, time.time() + 6, timeout=10)
    change(shop, "local", MODEL, "canary", lambda state: replace(state, canary=trial))
    assert answering(shop) != [old] or time.time() > trial.until
    eventually(lambda: answering(shop) == [old])
    assert state(shop).canary is None


def test_the_status_of_replicas_comes_from_prometheus(server, shop, monkeypatch):
    answering(shop)
    replicas = {
        "replicas": [f"127.0.0.1:{server.ports.grpc}"],
        "repository": server.deployment.repository,
    }
    monkeypatch.setenv("VLOPS_ADMIN_KEY", server.deployment.key)

    def live(prometheus):
        configure(shop, local=replicas | {"prometheus": prometheus})
        [status] = read_status(shop).environments
        return status.models[0].versions[0]

    eventually(lambda: live(server.deployment.prometheus).p95_ms)
    assert eventually(lambda: live(server.deployment.prometheus).queue_ms) > 0
    assert live("http://127.0.0.1:1").requests is None


def test_a_canary_needs_prometheus(tmp_path_factory):
    project = new_shop(tmp_path_factory)
    configure(project, local={"canary": PLAN})
    promote(project, register(project), waiver="the first has nothing to be compared with")
    with pytest.raises(VlopsError, match="has no Prometheus"):
        promote(project, register(project), waiver="a drill")


@pytest.mark.parametrize(
    ("figures", "faulty", "enough"),
    [
        (Figures(99, 0, 0.1, 0.1), False, False),
        (Figures(100, 1, 0.1, 0.1), False, True),
        (Figures(100, 3, 0.1, 0.1), False, False),
        (Figures(5, 5), True, False),
        (Figures(100, 0, 0.3, 0.1), True, True),
        (Figures(100, 0, 0.006, 0.002), False, True),
    ],
)
def test_the_figures_that_decide(figures, faulty, enough):
    assert (bool(figures.fault(Canary())), figures.suffice(Canary())) == (faulty, enough)
