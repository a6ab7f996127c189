"""Throughput and p99 latency from 16 clients, against the same weights in eager PyTorch.

    python benchmarks/serving.py PROJECT NAME@N NAME@M

The two versions are one checkpoint in float32 and in int8. Each request is a photo and a caption
from the model's test set. Both versions are gated and promoted in `local`, so use a copy.
"""

import json
import os
import shutil
import site
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from results import record

from vlops import api
from vlops.core.code import PACKAGE
from vlops.data.shards import ImageStore
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version
from vlops.release.environments import connect
from vlops.release.holds import hold
from vlops.release.repository import MAX_BATCH_SIZE
from vlops.serving.runtime import Request
from vlops.serving.triton.protocol import to_array

CLIENTS, ROUNDS, REQUESTS = 16, 2, 128
PEER = f"""
backend: "python"
max_batch_size: {MAX_BATCH_SIZE}
dynamic_batching {{}}
instance_group [{{kind: KIND_CPU}}]
input [{{name: "image", data_type: TYPE_STRING, dims: 1}}]
input [{{name: "text", data_type: TYPE_STRING, dims: 1}}]
output [{{name: "result", data_type: TYPE_STRING, dims: 1}}]
"""


def held_out_requests(project, version, count):
    images = ImageStore(project)
    dataset = api.open_dataset(project, min(version.datasets["evaluate"]))
    captions = {r.images[0]: r.caption for r in dataset.records("test") if r.caption}
    return [Request("retrieval", [images.read(i)], [captions[i]]) for i in sorted(captions)[:count]]


def send(ask, requests):
    """The seconds that all of the requests took, and that each one did."""

    def timed(request):
        started = time.perf_counter()
        ask(request)
        return time.perf_counter() - started

    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        latencies = list(clients.map(timed, requests))
    return time.perf_counter() - started, latencies


def start_peer(server, version):
    project, folder = server.deployment.project, Path(server.deployment.repository, "eager")
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(PEER)
    shutil.copy(Path(__file__).with_name("serving_peer.py"), folder / "1/model.py")
    paths = {
        "imports": [str(PACKAGE.parent), *site.getsitepackages()],
        "root": str(project.root),
        "bundle": str(project.store.fetch(version.bundle_key)),
        "checkpoint": str(project.store.fetch(version.checkpoint_key)),
    }
    (folder / "1/paths.json").write_text(json.dumps(paths))
    connect(project).load("eager")
    shutil.rmtree(folder)
    client = triton.InferenceServerClient(server.deployment.address(server.ports.grpc))

    def ask(request):
        inputs = [
            triton.InferInput(name, [1, 1], "BYTES").set_data_from_numpy(to_array(values)[None])
            for name, values in (("image", request.images), ("text", request.texts))
        ]
        return json.loads(client.infer("eager", inputs).as_numpy("result").item())

    return ask


def main(folder, *refs):
    project = api.Project.find(folder)
    full, int8 = (find_version(Ledger.of(project), ref) for ref in refs)
    assert full.checkpoint == int8.checkpoint
    requests = held_out_requests(project, full, REQUESTS)
    with api.running_triton(project, free_ports=True) as server:
        if not api.read_status(project, "local").environments[0].models:
            for version in (full, int8):
                api.run_gate(project, version.ref)
                api.promote(project, version.ref)
        hold(project, full.ref, "local", "benchmark")
        client = connect(project)
        servers = {
            "eager": start_peer(server, full),
            "float32": lambda request: client.ask(full.model, request, full.number),
            "int8": lambda request: client.ask(int8.model, request, int8.number),
        }
        eager, ours, _ = (ask(requests[0])["image_embeddings"] for ask in servers.values())
        np.testing.assert_allclose(eager, ours, atol=1e-3)
        runs = {name: [] for name in servers}
        for ask in servers.values():
            send(ask, requests[:CLIENTS])
        for _ in range(ROUNDS):
            for name, ask in servers.items():
                runs[name].append(send(ask, requests))
                print(name, f"{REQUESTS / runs[name][-1][0]:.1f} a second", os.getloadavg())

    rates = {name: float(REQUESTS / np.median([s for s, _ in r])) for name, r in runs.items()}
    p99 = {name: float(np.quantile([t for _, t in r], 0.99) * 1000) for name, r in runs.items()}
    command = "python benchmarks/serving.py PROJECT NAME@N NAME@M"
    for name, target in (("int8", "2x"), ("float32", "shown beside int8")):
        ours, peer = rates[name], rates["eager"]
        figures = {"ours": ours, "peer": peer, "unit": "requests/s", "ratio": ours / peer}
        record(f"serving throughput, {name}", **figures, target=target, command=command)
        ours, peer = p99[name], p99["eager"]
        figures = {"ours": ours, "peer": peer, "unit": "ms", "ratio": peer / ours}
        record(f"serving p99, {name}", **figures, target="no worse", command=command)


if __name__ == "__main__":
    main(*sys.argv[1:])
