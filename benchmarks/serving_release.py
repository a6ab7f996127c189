"""How long `vlops rollback` takes, and whether memory stays flat over 100,000 requests.

    python benchmarks/serving_release.py PROJECT rollback|memory

PROJECT is a copy of the demo's. For `rollback`, its model needs a second version.
"""

import re
import statistics
import sys
from itertools import cycle, islice
from pathlib import Path

import psutil
from measuring import timed_command
from results import record
from serving import requests_for, send

from vlops import api
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import list_versions
from vlops.release.environments import connect

ROLLBACKS = 5
ROUNDS, REQUESTS = 10, 10_000


def rollback(project, server, versions):
    seconds = []
    for _ in range(ROLLBACKS):
        for version in versions[-2:]:
            api.promote(project, version.ref, waiver="a benchmark")
        command = [sys.executable, "-m", "vlops", "-C", project.root, "rollback", version.model]
        seconds.append(timed_command(command).seconds)
    print(seconds)
    return "rollback, whole command", statistics.median(seconds), "s", "under 2 s"


def mebibytes(process):
    """Without the pages of files, which the kernel may drop, and so hide a leak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) / 1024


def memory(project, server, versions):
    api.promote(project, versions[-1].ref, waiver="a benchmark")
    client, triton, sizes = connect(project), psutil.Process(server.process.pid), []
    photos = [file.read_bytes() for file in sorted(project.root.glob("scenes/images/*"))[:200]]
    some = requests_for(project, versions[-1], "retrieval", photos)
    requests = list(islice(cycle(some), REQUESTS))
    # The first round is not counted: buffers grow to fit the largest batch.
    for _ in range(1 + ROUNDS):
        send(lambda request: client.ask(versions[-1].model, request), requests)
        sizes.append(sum(map(mebibytes, [triton, *triton.children()])))
        print(f"{sizes[-1]:.1f} MiB", flush=True)
    return "serving memory, growth over 100,000 requests", sizes[-1] - sizes[0], "MiB", "flat"


def main(folder, which):
    project, measure = api.Project.find(folder), {"rollback": rollback, "memory": memory}[which]
    with api.running_triton(project, free_ports=True) as server:
        name, figure, unit, target = measure(project, server, list_versions(Ledger.of(project)))
    command = f"python benchmarks/serving_release.py PROJECT {which}"
    record(name, ours=figure, peer=None, unit=unit, ratio=None, target=target, command=command)


if __name__ == "__main__":
    main(*sys.argv[1:])
