"""Each of a model's tasks beside the same weights in eager PyTorch, through each interface.

    python benchmarks/serving.py DATA PROJECT...

It times the newest version of each precision of a project's first model. The texts are those of its
records, and the photos are Flickr8k's test photos, all different. The versions are promoted in
`local`, so use projects that serve nobody.
"""

import base64
import json
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path
from statistics import median_low
from unittest.mock import patch

import numpy as np
import psutil
import serving_peer
import tritonclient.grpc
import tritonclient.http
from building import newest_versions, paths_of
from measuring import (
    DEVICE,
    WHERE,
    Measured,
    apart,
    operations,
    peak_gib,
    share_of_limit,
    timed,
    timed_command,
)
from results import record

from vlops import api
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import list_versions
from vlops.orchestration.local import keep_freed_memory
from vlops.release.environments import connect
from vlops.release.holds import hold
from vlops.release.repository import MAX_BATCH_SIZE
from vlops.serving.runtime import Request, Runtime, _close
from vlops.serving.triton.protocol import PARTS, pack, to_array, worker_name
from vlops.tasks import TASKS
from vlops.training.device import uses_bf16

CLIENTS, REQUESTS, ALONE = 16, 48, 8
# What ends a result's name, the protocol, and the numbers of clients and requests.
LOADS = (
    ("", "grpc", CLIENTS, REQUESTS),
    (", HTTP", "http", CLIENTS, REQUESTS),
    (", one client", "grpc", 1, ALONE),
)
# The peer lowers its precision too, if the CPU gives it a way to.
PEERS = {"float32": "float32", "int8": "bf16" if uses_bf16(DEVICE) else "float32"}
PEER = f"""
backend: "python"
max_batch_size: {MAX_BATCH_SIZE}
dynamic_batching {{}}
instance_group [{{kind: KIND_CPU}}]
input [{{name: "{PARTS}", data_type: TYPE_STRING, dims: -1, allow_ragged_batch: true}}]
output [{{name: "result", data_type: TYPE_STRING, dims: 1}}]
"""


def requests_for(project, version, name: str, photos: list[bytes]) -> list[Request]:
    task, images = TASKS[name], iter(photos)
    datasets = (api.open_dataset(project, ref) for ref in version.datasets["evaluate"])
    records = task.select([one for dataset in datasets for one in dataset.records()])
    asked = list({one.images or one.id: one for one in records}.values())[-REQUESTS:]
    return [
        Request(name, list(islice(images, task.images_asked)), list(map(str, texts)))
        for texts in islice(cycle(task.requests(asked)), REQUESTS)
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


def report(name: str, ours: float, peer: float, **more: float | str | None) -> None:
    command = "python benchmarks/serving.py DATA PROJECT"
    figures = {"ours": ours, "peer": peer, "unit": "requests/s", "ratio": ours / peer}
    record(name, **figures, target="2x", command=command, **more)


def memory_of(*words: str) -> float:
    """The peak of the process, among those started from here, with these words in its command."""
    [process] = (
        one
        for one in psutil.Process().children(recursive=True)
        if all(word in " ".join(one.cmdline()) for word in words)
    )
    return peak_gib(process.pid)


def through_triton(server, versions, gates, requests, title: str, work: float) -> None:
    theirs = asker(server, "grpc", None, "float32")(requests[0])
    assert _close(asker(server, "grpc", versions["float32"])(requests[0]), theirs, 0.01)

    def measure(ask, clients: int, count: int) -> tuple[float, float]:
        send(ask, requests[-max(2, clients) :], clients)
        return send(ask, requests[:count], clients)

    for way, protocol, *load in LOADS:
        peers = {PEERS[precision] for precision in versions}
        rates = {peer: measure(asker(server, protocol, None, peer), *load) for peer in peers}
        for precision, version in versions.items():
            rate, p99 = measure(asker(server, protocol, version), *load)
            peer_rate, peer_p99 = rates[PEERS[precision]]
            report(
                f"Serving {title}{WHERE}, {precision}{way}",
                rate,
                peer_rate,
                p99=p99,
                peer_p99=peer_p99,
                ours_gib=memory_of(worker_name(version.model, version.number)),
                peer_gib=memory_of(serving_peer.__file__, PEERS[precision]),
                matmul_share=share_of_limit(work, 1 / rate),
                gate=gates.get(precision),
            )


def median_batch(is_peer: bool, paths: list[str], requests: list[Request]) -> Measured:
    runtime = serving_peer.eager_runtime(*paths) if is_peer else Runtime(Path(paths[1]))
    runtime.graphs.open_all()
    runtime.answer(requests[-CLIENTS:])
    batches = (timed(partial(runtime.answer, some)) for some in batched(requests, CLIENTS))
    return median_low(batches)


def from_python(paths: list[str], requests: list[Request], title: str) -> None:
    ours, peer = (apart(median_batch, is_peer, paths, requests) for is_peer in (False, True))
    rates = CLIENTS / ours.seconds, CLIENTS / peer.seconds
    report(f"Predicting {title}{WHERE}", *rates, ours_gib=ours.gib, peer_gib=peer.gib)


def as_commands(version, paths: list[str], request: Request, title: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        photos = [Path(folder, str(number)) for number in range(len(request.images))]
        for photo, data in zip(photos, request.images, strict=True):
            photo.write_bytes(data)
        line = {"task": request.task, "image": list(map(str, photos)), "text": request.texts}
        (file := Path(folder, "requests.jsonl")).write_text(json.dumps(line))
        predict = ["-m", "vlops", "-C", paths[0], "predict", version.ref, "--input", file]
        ours = timed_command([sys.executable, *predict])
        parts = pack(request.task, request.images, request.texts).ravel()
        file.write_text(json.dumps([[base64.b64encode(part).decode() for part in parts]]))
        with file.open() as batch:
            peer = timed_command([sys.executable, serving_peer.__file__, *paths], batch)
    name, rates = f"Predicting {title}{WHERE}, command line", (1 / ours.seconds, 1 / peer.seconds)
    report(name, *rates, ours_gib=ours.gib, peer_gib=peer.gib)


def time_model(project: api.Project, photos: list[bytes]) -> None:
    versions = newest_versions(project, list_versions(Ledger.of(project))[0].model)
    full, gates = versions["float32"], {}
    assert {one.checkpoint for one in versions.values()} == {full.checkpoint}
    paths = list(map(str, paths_of(project, full)))
    recipe = full.provenance["register"]["plan"]["settings"]["recipe"]
    eager = serving_peer.eager_runtime(*paths)
    with api.running_triton(project, free_ports=True) as server:
        for precision, version in sorted(versions.items()):
            if version is not full:
                # Against float32 alone, and not the versions of earlier runs too.
                with patch("vlops.release.gate._rivals", return_value=[full.ref]):
                    gates[precision] = api.run_gate(project, version.ref).outcome
            api.promote(project, version.ref, waiver="a benchmark")
            hold(project, version.ref, "local", precision)
        for peer in {PEERS[precision] for precision in versions}:
            start_peer(server, paths, peer)
        for task in eager.manifest.tasks:
            requests, title = requests_for(project, full, task, photos), f"{task}, {recipe}"
            from_python(paths, requests, title)
            work = operations(partial(eager.answer, requests[-4:])) / 4
            through_triton(server, versions, gates, requests, title, work)
            as_commands(full, paths, requests[0], title)


def main(data: Path, *folders: Path) -> None:
    names = (data / "flickr8k/Flickr_8k.testImages.txt").read_text().split()[: 2 * REQUESTS]
    photos = [(data / "flickr8k/images" / name).read_bytes() for name in names]
    keep_freed_memory()
    for folder in folders:
        time_model(api.Project.find(folder), photos)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
