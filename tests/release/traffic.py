"""Steady requests over HTTP and gRPC, and servers to send them to."""

import base64
import itertools
import json
import re
import shutil
import threading
import urllib.request
from collections import Counter
from contextlib import contextmanager

from release.bundles import COLOURS, MODEL, question
from support import require

from vlops.release.embedded import running_triton
from vlops.release.environments import find_deployment
from vlops.serving.client import Client


class Traffic:
    """Set `make` and `pause` to change it. `answers` counts versions, and `errors` messages."""

    def __init__(self, servers, pause=0.02):
        self.make = lambda number: question(COLOURS[number % 3], 5000 + number % 600)
        self.answers, self.errors = Counter(), Counter()
        self.pause, self._done, self._numbers = pause, threading.Event(), itertools.count()
        asks = [ask for s in servers for ask in (_over_http(s.ports), _over_grpc(s.ports))]
        self._threads = [threading.Thread(target=self._run, args=[ask]) for ask in asks]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _run(self, ask):
        while not self._done.wait(self.pause):
            try:
                self.answers[ask(self.make(next(self._numbers)))] += 1
            except Exception as error:
                self.errors[str(error)] += 1


def _over_grpc(ports):
    client = Client(f"127.0.0.1:{ports.grpc}")
    return lambda request: client.ask(MODEL, request)["version"]


def _over_http(ports):
    def ask(request):
        image = base64.b64encode(request.images[0]).decode()
        values = {"task": request.task, "text": request.texts[0], "image_base64": image}
        inputs = [
            {"name": name, "datatype": "BYTES", "shape": [1], "data": [value]}
            for name, value in values.items()
        ]
        body = json.dumps({"inputs": inputs, "outputs": [{"name": "version"}]}).encode()
        url = f"http://127.0.0.1:{ports.http}/v2/models/{MODEL}/infer"
        with urllib.request.urlopen(url, body, timeout=60) as response:
            return json.load(response)["outputs"][0]["data"][0]

    return ask


def answering(project, environment="local"):
    """The version that each replica answers with."""
    clients = find_deployment(project, environment).clients()
    return [client.ask(MODEL, question())["version"] for client in clients]


@contextmanager
def monitored_triton(project):
    """The embedded Triton with Prometheus, whose shipped rules take seconds in place of minutes."""
    require(shutil.which("prometheus"), "prometheus")
    settings, rules = (project.root / f"infra/prometheus/{n}.yml" for n in ("prometheus", "rules"))
    settings.write_text(settings.read_text().replace("5s", "250ms"))
    rules.write_text(
        re.sub(r"for: \d+m", "for: 1s", re.sub(r"\[\d+m]", "[20s]", rules.read_text()))
    )
    with running_triton(project, free_ports=True, monitored=True) as server:
        yield server
