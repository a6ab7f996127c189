"""The Triton model that applications call. It picks a version and passes the request on.

It holds no weights, so a release can replace it in a moment. It answers from threads and never
waits in `execute`, so that requests queue at the workers, where Triton batches them.
"""

import base64
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import triton_python_backend_utils as pb
from prometheus_client import multiprocess

from . import metrics
from .protocol import (
    MAX_REQUEST_BYTES,
    PARTS,
    PROBE,
    SCHEMA,
    WORKER_OUTPUTS,
    pack,
    to_array,
    worker_name,
)

THREADS = 64
MAX_WAITING = 1024
# Triton defines these only after it has imported the model.
CODES = {
    metrics.BAD_REQUEST: "INVALID_ARG",
    metrics.OVERLOADED: "UNAVAILABLE",
    metrics.FAILED: "INTERNAL",
}


class RequestError(Exception):
    def __init__(self, message: str, outcome: str = metrics.BAD_REQUEST) -> None:
        super().__init__(message)
        self.outcome = outcome


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.routing = json.loads(config["parameters"]["vlops"]["string_value"])
        self.model, self.live = args["model_name"], str(self.routing["live"])
        self.canary = self.routing["canary"]
        self.tasks: dict[str, list[str]] = self.routing["tasks"]
        self.threads = ThreadPoolExecutor(THREADS)
        # A canary that hangs can tie up only half of the threads. Beyond that it is passed over.
        self.canary_threads = ThreadPoolExecutor(THREADS // 2)
        self.canary_places = threading.Semaphore(THREADS // 2)
        self.places = threading.Semaphore(MAX_WAITING)
        # Prometheus sees no increase in a counter's first value, so each one starts at zero.
        for version, tasks in self.tasks.items():
            for task in tasks:
                metrics.LATENCY.labels(self.model, version, task)
                for outcome in metrics.OUTCOMES:
                    metrics.REQUESTS.labels(self.model, version, task, outcome)
        metrics.forget_dead_processes()
        share = self.canary["share"] if self.canary else 0
        metrics.TRAFFIC.labels(self.model, self.live).set(1 - share)
        if self.canary:
            metrics.TRAFFIC.labels(self.model, self.canary["version"]).set(share)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                task, version, parts = self._read(request)
                if not self.places.acquire(blocking=False):
                    raise RequestError("Too many requests are waiting.", metrics.OVERLOADED)
            except RequestError as error:
                self._count(self.live, metrics.UNKNOWN, error.outcome)
                _send(sender, _failure(error))
            else:
                self.threads.submit(self._serve, sender, task, version, parts, time.monotonic())

    def finalize(self) -> None:
        self.threads.shutdown()
        self.canary_threads.shutdown()
        multiprocess.mark_process_dead(os.getpid())

    def _read(self, request: Any) -> tuple[str | None, str | None, Any]:
        given: dict[str, list[bytes]] = {tensor["name"]: [] for tensor in SCHEMA["inputs"]}
        given |= {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
        if sum(len(value) for values in given.values() for value in values) > MAX_REQUEST_BYTES:
            raise RequestError(f"A request may hold {MAX_REQUEST_BYTES >> 20} MiB. Split this one.")
        try:
            images = given["image"] + [base64.b64decode(data) for data in given["image_base64"]]
            texts = [text.decode() for text in given["text"]]
            task, version = (
                given[k][0].decode() if given[k] else None for k in ("task", "version")
            )
        except ValueError:
            raise RequestError("Text must be UTF-8, and `image_base64` base64.") from None
        if version is not None:
            version = version.removeprefix(f"{self.model}@")
            if version not in self.tasks:
                served = ", ".join(f"{self.model}@{number}" for number in self.tasks)
                raise RequestError(f"That version is not served here. These are: {served}.")
        return task, version, pack(task, images, texts)

    def _serve(
        self, sender: Any, task: str | None, named: str | None, parts: Any, arrived: float
    ) -> None:
        try:
            if task == PROBE:
                workers = {number: json.loads(self._call(number, parts)) for number in self.tasks}
                version, result = self.live, json.dumps([self.routing, workers]).encode()
            else:
                version, result = self._route(task, named, parts, arrived)
            outputs = {"result": result, "version": f"{self.model}@{version}".encode()}
            response = pb.InferenceResponse(
                [pb.Tensor(k, to_array([v])) for k, v in outputs.items()]
            )
        except Exception as error:  # The client waits until it is answered, whatever went wrong.
            response = _failure(error)
        self.places.release()
        _send(sender, response)

    def _route(
        self, task: str | None, named: str | None, parts: Any, arrived: float
    ) -> tuple[str, bytes]:
        candidate = None if named else self._draw_canary()
        if candidate:
            call = self.canary_threads.submit(self._call, candidate, parts)
            call.add_done_callback(lambda _: self.canary_places.release())
            with suppress(RequestError, TimeoutError):
                result = call.result(self.canary["timeout"])
                self._count(candidate, task, metrics.OK, arrived)
                return candidate, result
        version = named or self.live
        try:
            result = self._call(version, parts)
        except RequestError as error:
            self._count(version, task, error.outcome)
            raise
        self._count(version, task, metrics.OK, arrived)
        if candidate:
            # Only what the live version could answer counts against the candidate.
            self._count(candidate, task, metrics.FAILED)
        return version, result

    def _draw_canary(self) -> str | None:
        # A canary stops taking traffic by itself if whoever was judging it has gone.
        running = self.canary and time.time() < self.canary["until"]
        drawn = running and random.random() < self.canary["share"]
        has_place = drawn and self.canary_places.acquire(blocking=False)
        return str(self.canary["version"]) if has_place else None

    def _call(self, version: str, parts: Any) -> bytes:
        response = pb.InferenceRequest(
            model_name=worker_name(self.model, version),
            inputs=[pb.Tensor(PARTS, parts)],
            requested_output_names=WORKER_OUTPUTS,
        ).exec()
        if response.has_error():
            raise RequestError(response.error().message(), metrics.FAILED)
        result, refusal = (
            pb.get_output_tensor_by_name(response, name).as_numpy().item()
            for name in WORKER_OUTPUTS
        )
        if refusal:
            raise RequestError(refusal.decode())
        return result

    def _count(
        self, version: str, task: str | None, outcome: str, arrived: float | None = None
    ) -> None:
        tasks = self.tasks[version]
        if task is None and len(tasks) == 1:
            task = tasks[0]
        labels = self.model, version, task if task in tasks else metrics.UNKNOWN
        metrics.REQUESTS.labels(*labels, outcome).inc()
        if arrived is not None:
            metrics.LATENCY.labels(*labels).observe(time.monotonic() - arrived)


def _failure(error: Exception) -> Any:
    outcome = error.outcome if isinstance(error, RequestError) else metrics.FAILED
    return pb.InferenceResponse(
        error=pb.TritonError(str(error), getattr(pb.TritonError, CODES[outcome]))
    )


def _send(sender: Any, response: Any) -> None:
    sender.send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
