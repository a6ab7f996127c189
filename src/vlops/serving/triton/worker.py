"""The Triton model that holds one version and answers batches of requests."""

import json
import os
import time
import traceback
from bisect import bisect_left
from pathlib import Path
from typing import Any

import onnxruntime
import triton_python_backend_utils as pb
from prometheus_client import multiprocess

from vlops.core.errors import VlopsError
from vlops.serving.bundle import verify_bundle
from vlops.serving.runtime import Request, Runtime

from . import metrics, signals
from .protocol import PARTS, PROBE, WORKER_OUTPUTS, to_array, unpack

BUNDLE = Path(__file__).parent / "bundle"
# Drift is measured on a sample, which may take this share of the time.
SAMPLING_BUDGET = 0.03


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        settings = json.loads(config["parameters"]["vlops"]["string_value"])
        verify_bundle(BUNDLE, settings["bundle"])
        device: Any = os.environ.get("VLOPS_DEVICE", "auto")
        if device == "cuda":
            onnxruntime.preload_dlls()
        self.runtime = Runtime(BUNDLE, device)
        # The warm-up: a version that gives other results than at export never becomes ready.
        self.runtime.replay_golden()
        self.labels = settings["model"], settings["version"]
        self.reference: signals.Reference = settings["reference"]
        self.next_sample = 0.0
        for task, by_signal in self.reference.items():
            for signal, bins in by_signal.items():
                for number, share in enumerate(bins["shares"]):
                    metrics.REFERENCE.labels(*self.labels, task, signal, number).set(share)
                    metrics.OBSERVED.labels(*self.labels, task, signal, number)

    def execute(self, batch: list[Any]) -> list[Any]:
        requests = [_read(one) for one in batch]
        real = [request for request in requests if request.task != PROBE]
        if real:
            metrics.BATCH_SIZE.labels(*self.labels).observe(len(real))
        responses = iter(self._answer(real))
        facts = {"bundle": self.runtime.digest, "device": self.runtime.graphs.device}
        return [_result(facts) if r.task == PROBE else next(responses) for r in requests]

    def finalize(self) -> None:
        multiprocess.mark_process_dead(os.getpid())

    def _answer(self, requests: list[Request]) -> list[Any]:
        try:
            outcomes = self.runtime.answer(requests)
            return [self._respond(*pair) for pair in zip(requests, outcomes, strict=True)]
        except Exception as error:
            if len(requests) > 1:
                return [response for one in requests for response in self._answer([one])]
            # The exception's text may quote the request, so only its place is logged.
            place = "".join(traceback.format_tb(error.__traceback__))
            pb.Logger.log_error(f"{type(error).__name__} at\n{place}")
            return [pb.InferenceResponse(error=pb.TritonError("The model failed."))]

    def _respond(self, request: Request, outcome: dict[str, Any] | VlopsError) -> Any:
        if isinstance(outcome, VlopsError):
            return _response(refusal=str(outcome))
        response = _result(outcome)
        self._observe(request, outcome)
        return response

    def _observe(self, request: Request, result: dict[str, Any]) -> None:
        task = request.task or self.runtime.manifest.tasks[0]
        for prediction in signals.predictions(result):
            metrics.CONFIDENCE.labels(*self.labels, task).observe(prediction["confidence"])
        if task not in self.reference or time.monotonic() < self.next_sample:
            return
        started = time.thread_time()
        for signal, value in signals.measure(request.images, request.texts, result).items():
            if bins := self.reference[task].get(signal):
                number = bisect_left(bins["edges"], value)
                metrics.OBSERVED.labels(*self.labels, task, signal, number).inc()
        self.next_sample = time.monotonic() + (time.thread_time() - started) / SAMPLING_BUDGET


def _read(request: Any) -> Request:
    try:
        return Request(*unpack(pb.get_input_tensor_by_name(request, PARTS).as_numpy()))
    except (ValueError, TypeError):  # Not from a router. An empty request is refused by itself.
        return Request()


def _result(result: dict[str, Any]) -> Any:
    return _response(result=json.dumps(result, allow_nan=False, separators=(",", ":")))


def _response(**texts: str) -> Any:
    outputs = [pb.Tensor(name, to_array([texts.get(name, "")])[None]) for name in WORKER_OUTPUTS]
    return pb.InferenceResponse(outputs)
