"""A Triton model that takes no requests, and serves the metrics of all the others over HTTP."""

import os
from typing import Any

from prometheus_client import CollectorRegistry, multiprocess, start_http_server


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        host, _, port = os.environ["VLOPS_METRICS_ADDRESS"].rpartition(":")
        start_http_server(int(port), host, registry)

    def execute(self, requests: list[Any]) -> list[Any]:
        raise ValueError("This model takes no requests.")
