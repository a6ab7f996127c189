"""Each of a model's tasks beside the same weights in eager PyTorch, through each interface.

    python benchmarks/serving.py PROJECT MODEL

It times the model's newest version of each precision, on photos of its test set, all different.
They are promoted in `local`, so use a project that serves nobody.
"""

import base64
import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import serving_peer
import tritonclient.grpc
import tritonclient.http
from building import newest_versions
from measuring import WHERE
from results import record

from vlops import api
from vlops.data.shards import ImageStore
from vlops.orchestration.local import keep_freed_memory
from vlops.orchestration.stages import run_stage
from vlops.release.environments import connect
from vlops.release.holds import hold
from vlops.release.repository import MAX_BATCH_SIZE
from vlops.serving.bundle import Manifest
from vlops.serving.runtime import Request, Runtime, _close
from vlops.serving.triton.protocol import PARTS, pack, to_array
from vlops.tasks import TASKS

CLIENTS, REQUESTS, ALONE = 16, 48, 8
PEER = f"""
backend: "python"
max_batch_size: {MAX_BATCH_SIZE}
dynamic_batching {{}}
instance_group [{{kind: KIND_CPU}}]
input [{{name: "{PARTS}", data_type: TYPE_STRING, dims: -1, allow_ragged_batch: true}}]
output [{{name: "result", data_type: TYPE_STRING, dims: 1}}]
"""


def held_out_requests(project, version, count, name="retrieval") -> list[Request]:
    task, files = TASKS[name], ImageStore(project)
    datasets = (api.open_dataset(project, ref) for ref in version.datasets["evaluate"])
    records = task.select([one for dataset in datasets for one in dataset.records("test")])
    by_photo = {one.images: one for one in records}
    return [
        Request(name, list(map(files.read, one.images[: task.images_asked])), task.request(one))
        for _, one in sorted(by_photo.items())[:count]
    ]


def send(ask, requests, clients=CLIENTS) -> tuple[float, float]:
    """Requests a second, and the 99th percentile of their latency in seconds."""

    def latency(request: Request) -> float:
        started = time.perf_counter()
        ask(request)
        return time.perf_counter() - started

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        latencies = list(pool.map(latency, requests))
    return len(requests) / (time.perf_counter() - started), float(np.quantile(latencies, 0.99))


def asker(server, protocol: str, version, peer: str = ""):
    """Asks that version, or else the peer of that precision. Each thread has its own connection."""
    triton, own = getattr(tritonclient, protocol), threading.local()

    def ask(request: Request) -> dict:
        if not hasattr(own, "client"):
            address = server.deployment.address(getattr(server.ports, protocol))
            own.client = triton.InferenceServerClient(address)
        arrays = {PARTS: pack(request.task, request.images, request.texts)}
        if version:
            fields = {"task": [request.task], "image": request.images, "text": request.texts}
            fields["version"] = [version.ref]
            arrays = {name: to_array(values) for name, values in fields.items() if values}
        inputs = [
            triton.InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        answer = own.client.infer(version.model if version else f"eager-{peer}", inputs)
        return json.loads(answer.as_numpy("result").item())

    return ask


def start_peer(server, paths: list[str], precision: str) -> None:
    folder = Path(server.deployment.repository, f"eager-{precision}")
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(PEER)
    shutil.copy(Path(__file__).with_name("serving_relay.py"), folder / "1/model.py")
    command = [sys.executable, serving_peer.__file__, *paths, precision]
    (folder / "1/command.json").write_text(json.dumps(command))
    connect(server.deployment.project).load(folder.name)
    shutil.rmtree(folder)


def report(name: str, ours: float, peer: float, **more: float) -> None:
    command = "python benchmarks/serving.py PROJECT MODEL"
    figures = {"ours": ours, "peer": peer, "unit": "requests/s", "ratio": ours / peer}
    record(name + WHERE, **figures, target="2x", command=command, **more)


def through_triton(server, versions: dict, requests: list[Request], title: str) -> None:
    peers = asker(server, "grpc", None, "float32")(requests[0])
    assert _close(asker(server, "grpc", versions["float32"])(requests[0]), peers, 0.01)
    for way, protocol, clients, some in (
        ("gRPC", "grpc", CLIENTS, requests),
        ("HTTP", "http", CLIENTS, requests),
        ("gRPC, one client", "grpc", 1, requests[:ALONE]),
    ):
        for precision, version in versions.items():
            sides = asker(server, protocol, version), asker(server, protocol, None, precision)
            for ask in sides:
                send(ask, some[:4], clients)
            (ours, our_p99), (rate, p99) = (send(ask, some, clients) for ask in sides)
            report(f"Serving {title}, {precision}, {way}", ours, rate, p99=our_p99, peer_p99=p99)


def from_python(paths: list[str], requests: list[Request], title: str) -> None:
    rates = []
    for runtime in (Runtime(Path(paths[1])), serving_peer.eager_runtime(*paths)):
        runtime.answer(requests[:2])
        rates.append(CLIENTS * send(runtime.answer, [requests[:CLIENTS]], 1)[0])
    report(f"Predicting {title}, Python, a batch of {CLIENTS}", *rates)


def as_commands(version, paths: list[str], request: Request, title: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        photo, file = Path(folder, "photo"), Path(folder, "requests.jsonl")
        photo.write_bytes(request.images[0])
        line = {"task": request.task, "image": [str(photo)], "text": request.texts}
        file.write_text(json.dumps(line))
        ours = [sys.executable, "-m", "vlops", "-C", paths[0], "predict", version.ref, "--input"]
        commands = [*ours, file], [sys.executable, serving_peer.__file__, *paths]
        parts = pack(request.task, request.images, request.texts).ravel()
        batch = json.dumps([[base64.b64encode(part).decode() for part in parts]])
        run = partial(subprocess.run, input=batch, text=True, check=True, capture_output=True)
        rates = [send(run, [command], 1)[0] for command in commands]
    report(f"Predicting {title}, command line, one request", *rates)


def main(folder: str, model: str) -> None:
    project = api.Project.find(folder)
    run_stage(project, "register", model)
    versions = newest_versions(project, model)
    full = versions["float32"]
    assert {one.checkpoint for one in versions.values()} == {full.checkpoint}
    stored = map(project.store.fetch, (full.bundle_key, full.checkpoint_key))
    paths, recipe = list(map(str, (project.root, *stored))), full.provenance["register"]
    requests = {
        f"{recipe['plan']['settings']['recipe']} {task}": held_out_requests(
            project, full, REQUESTS, task
        )
        for task in Manifest.read(Path(paths[1])).tasks
    }
    keep_freed_memory()
    with api.running_triton(project, free_ports=True) as server:
        for precision, version in versions.items():
            api.promote(project, version.ref, waiver="a benchmark")
            hold(project, version.ref, "local", precision)
            start_peer(server, paths, precision)
        for title, some in requests.items():
            through_triton(server, versions, some, title)
    title, some = next(iter(requests.items()))
    from_python(paths, some, title)
    as_commands(full, paths, some[0], title)


if __name__ == "__main__":
    main(*sys.argv[1:])
