"""Releases over three real Triton processes. Each test leaves them serving some good version."""

import itertools
import json
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from kfp import local
from release.bundles import MODEL, question, register
from release.shops import configure, new_shop
from release.traffic import Traffic, answering
from services import eventually

from vlops.core.errors import RefusedError, VlopsError
from vlops.ledger.chain import Ledger, ledger_url
from vlops.ledger.versions import find_version
from vlops.monitoring.status import read_status
from vlops.orchestration.cluster import Cluster
from vlops.orchestration.snapshots import remote_url, take_snapshot
from vlops.release.embedded import running_triton
from vlops.release.environments import connect, find_deployment
from vlops.release.gate import run_gate
from vlops.release.holds import hold
from vlops.release.prometheus import read_samples
from vlops.release.promotion import promote
from vlops.release.repository import Repository
from vlops.release.rollback import resume, rollback
from vlops.release.state import read_state
from vlops.serving.client import Client


class Fleet:
    def __init__(self, project):
        self.project, self.servers, self._stacks = project, [], []
        self._declare(["127.0.0.1:1"])

    def start(self):
        self._stacks.append(stack := ExitStack())
        self.servers.append(stack.enter_context(running_triton(self.project, "prod", True)))
        self._declare([f"127.0.0.1:{server.ports.grpc}" for server in self.servers])

    def stop(self):
        """Stop the last replica, which stays declared."""
        self.servers.pop()
        self._stacks.pop().close()

    def release(self, **traits):
        promote(self.project, ref := register(self.project, **traits), "prod", waiver="a drill")
        return ref

    @property
    def live(self):
        return f"{MODEL}@{read_state(Ledger.of(self.project), 'prod', MODEL).live}"

    def answering(self):
        return answering(self.project, "prod")

    def processes(self):
        """The first replica's Python processes, each with the name of its model."""
        for child in psutil.Process(self.servers[0].process.pid).children():
            with suppress(psutil.NoSuchProcess):
                yield from ((child, Path(file).parts[-3]) for file in child.cmdline()[1:2])

    def _declare(self, replicas):
        repository = str(self.project.root / "served")
        configure(
            self.project, prod={"replicas": replicas, "repository": repository, "automatic": True}
        )


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLOPS_ADMIN_KEY", "a-key")
        fleet = Fleet(new_shop(tmp_path_factory))
        try:
            for _ in range(3):
                fleet.start()
            fleet.release()
            yield fleet
        finally:
            while fleet.servers:
                fleet.stop()


def test_twenty_promotions_and_rollbacks_lose_no_request(fleet):
    old, candidates = fleet.live, [register(fleet.project) for _ in range(2)]
    with Traffic(fleet.servers) as traffic:
        for turn in range(20):
            new = candidates[turn // 10]
            promote(fleet.project, new, "prod", waiver="a drill")
            assert fleet.answering() == [new] * 3
            rollback(fleet.project, MODEL, "prod")
            assert fleet.answering() == [old] * 3
    assert not traffic.errors
    assert set(traffic.answers) == {old, *candidates}
    # What has been replaced gives its memory back.
    left = [MODEL, *(ref.replace("@", ".v") for ref in (old, new)), "vlops.metrics"]
    eventually(lambda: sorted(model for _, model in fleet.processes()) == left, seconds=20)


def test_a_promotion_that_is_killed_at_any_step_is_finished_or_undone(fleet):
    command = [sys.executable, Path(__file__).with_name("doomed.py"), fleet.project.root]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    went_live = []
    # The replicas are alike, so steady traffic to one will do. All are asked after each kill.
    with subprocess.Popen(command, **pipes) as doomed, Traffic(fleet.servers[:1]) as traffic:
        for step in itertools.count(1):
            old, new = fleet.live, register(fleet.project)
            print(new, step, file=doomed.stdin, flush=True)
            if (code := int(doomed.stdout.readline())) == 0:
                break
            assert code == -signal.SIGKILL
            assert set(fleet.answering()) <= {old, new}
            read_status(fleet.project)
            assert fleet.answering() == [fleet.live] * 3
            went_live.append(fleet.live == new)
    assert not traffic.errors
    assert len(went_live) >= 10 and went_live == sorted(went_live) and len(set(went_live)) == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [("byte", "altered: pair.onnx"), ("load", "pair.onnx failed"), ("run", "out of data bounds")],
)
def test_a_broken_bundle_never_takes_traffic(fleet, fault, message):
    old, broken = fleet.live, register(fleet.project, fault=fault)
    if fault == "byte":
        version = find_version(Ledger.of(fleet.project), broken)
        flip_last_byte(fleet.project.store.fetch(version.bundle_key) / "pair.onnx")
    with Traffic(fleet.servers) as traffic, pytest.raises(VlopsError, match=message):
        promote(fleet.project, broken, "prod", waiver="a drill")
    assert not traffic.errors and set(traffic.answers) <= {old}
    assert fleet.answering() == [fleet.live] * 3 == [old] * 3
    assert not (fleet.project.root / "served" / broken.replace("@", ".v")).exists()


def test_a_byte_that_changes_on_the_way_to_the_replicas_is_caught(fleet, monkeypatch):
    write = Repository.write_worker

    def write_badly(self, bundle, settings):
        write(self, bundle, settings)
        flip_last_byte(Path(self.address, f"{MODEL}.v{settings['version']}/0/bundle/salt"))

    monkeypatch.setattr(Repository, "write_worker", write_badly)
    with pytest.raises(VlopsError, match="altered: salt"):
        fleet.release()


def test_a_replica_that_only_acknowledges_undoes_the_promotion(fleet, monkeypatch):
    old, deaf, load = fleet.live, f"127.0.0.1:{fleet.servers[1].ports.grpc}", Client.load
    monkeypatch.setattr(
        Client, "load", lambda self, name: (self.address, name) == (deaf, MODEL) or load(self, name)
    )
    with Traffic(fleet.servers) as traffic, pytest.raises(VlopsError, match=f"undone. {deaf}"):
        fleet.release()
    assert not traffic.errors
    assert fleet.answering() == [fleet.live] * 3 == [old] * 3
    actions = [entry.body["action"] for entry in Ledger.of(fleet.project).entries("release")]
    assert actions[-2:] == ["promote", "undo"]


def test_a_sick_replica_holds_up_neither_an_undo_nor_a_rollback(fleet, monkeypatch):
    old, new = fleet.live, fleet.release()
    sick, load = f"127.0.0.1:{fleet.servers[0].ports.grpc}", Client.load

    def load_unless_sick(self, name):
        if (self.address, name) == (sick, MODEL):
            raise VlopsError("It is out of memory.")
        load(self, name)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "load", load_unless_sick)
        with pytest.raises(VlopsError, match="incomplete: It is out of memory"):
            fleet.release()
        assert fleet.answering() == [new] * 3
        with pytest.raises(VlopsError, match="recorded and made, except on"):
            rollback(fleet.project, MODEL, "prod")
        assert fleet.answering() == [new, old, old]
    read_status(fleet.project)
    assert fleet.answering() == [old] * 3


def test_of_two_promotions_at_once_one_wins(fleet):
    refs = [register(fleet.project) for _ in range(2)]
    for ref in refs:
        run_gate(fleet.project, ref, "prod")
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(promote, fleet.project, ref, "prod") for ref in refs]
    errors = [call.exception() for call in calls]
    assert {type(error) for error in errors} == {type(None), RefusedError}
    assert fleet.answering() == [refs[errors.index(None)]] * 3


def test_a_replica_that_was_down_comes_back_on_the_right_version(fleet):
    old, new = fleet.live, fleet.release()
    fleet.stop()
    with pytest.raises(VlopsError, match="Nothing was changed"):
        fleet.release()
    with pytest.raises(VlopsError, match="recorded and made, except on"):
        rollback(fleet.project, MODEL, "prod")
    # The withdrawn version has the highest number, and is still in the repository.
    assert (fleet.project.root / "served" / new.replace("@", ".v")).exists()
    fleet.start()
    assert fleet.answering() == [old] * 3


def test_a_held_version_answers_until_its_index_is_rebuilt(fleet):
    old = find_version(Ledger.of(fleet.project), fleet.live)
    hold(fleet.project, old.ref, "prod", "catalogue")
    fleet.release()
    new = fleet.release()
    client = connect(fleet.project, "prod")
    assert client.ask(MODEL, question(), old.number)["version"] == old.ref
    hold(fleet.project, new, "prod", "catalogue")
    with pytest.raises(RefusedError, match="not served here"):
        client.ask(MODEL, question(), old.number)
    with pytest.raises(RefusedError, match="not released"):
        hold(fleet.project, register(fleet.project), "prod", "catalogue")


def test_a_version_that_hangs_is_rolled_back(fleet):
    old, new = fleet.live, fleet.release()
    [worker] = [one for one, model in fleet.processes() if model == new.replace("@", ".v")]
    with Traffic(fleet.servers[:1]):
        worker.suspend()
        try:
            rollback(fleet.project, MODEL, "prod")
            assert fleet.answering() == [old] * 3
        finally:
            worker.resume()


@pytest.mark.parametrize("part", ["worker", "router"])
def test_a_model_whose_process_died_is_restarted_by_the_next_command(fleet, part):
    name = fleet.live.replace("@", ".v") if part == "worker" else MODEL
    for process, model in fleet.processes():
        if model == name:
            process.kill()
    with pytest.raises(VlopsError):
        fleet.answering()
    read_status(fleet.project)
    assert fleet.answering() == [fleet.live] * 3
    if part == "router":
        # The dead one's share of the traffic would look like replicas that disagree.
        fleet.release()
        replica = replace(fleet.servers[0].deployment, ports=fleet.servers[0].ports)
        eventually(
            lambda: [s.name for s in read_samples(replica)].count("vlops_traffic_share") == 1, 20
        )


def test_the_promotion_pipeline_gates_and_promotes_from_an_empty_folder(
    fleet, tmp_path, monkeypatch
):
    project, new = fleet.project, register(fleet.project)
    resume(project, MODEL, "prod")
    monkeypatch.syspath_prepend(project.root)
    monkeypatch.setenv("VLOPS_LEDGER", ledger_url(project))
    define = runpy.run_path(str(project.root / "pipelines/promote.py"))["promote"]
    pipeline = define(Cluster(retries=0), "VLOPS_ADMIN_KEY")
    local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path))
    places = {"remote": remote_url(project), "snapshot": take_snapshot(project)}
    result = json.loads(pipeline(version=new, environment="prod", **places).output)
    assert result["verdict"]["outcome"] == "pass"
    assert fleet.answering() == [new] * 3


def test_the_key_guards_model_control_and_no_process_shows_it(fleet):
    triton = psutil.Process(fleet.servers[0].process.pid)
    shown = str([triton.cmdline(), *(child.cmdline() for child, _ in fleet.processes())])
    assert "--model-repository" in shown and "a-key" not in shown
    with pytest.raises(VlopsError, match="key is wrong"):
        Client(f"127.0.0.1:{fleet.servers[0].ports.grpc}").unload(MODEL)


def test_the_models_of_others_are_left_alone(fleet):
    theirs = fleet.project.root / "served/theirs/config.pbtxt"
    theirs.parent.mkdir()
    theirs.write_text("# theirs")
    with pytest.raises(RefusedError, match="belongs to another"):
        fleet.release(model="theirs")
    assert theirs.read_text() == "# theirs"
    with pytest.raises(RefusedError, match="belongs to another"):
        Repository(find_deployment(fleet.project, "prod").repository).claim(MODEL, "other/prod")


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
