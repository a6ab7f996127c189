"""Putting held-out records to a bundle one at a time, as clients will."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlops.core.errors import VlopsError
from vlops.core.files import digest_of
from vlops.core.progress import Advance, progress
from vlops.core.records import Record
from vlops.data.shards import ImageStore
from vlops.serving.bundle import Manifest
from vlops.serving.runtime import MAX_TEXTS, Request, Runtime
from vlops.serving.triton.signals import Reference, make_bins, measure
from vlops.tasks import TASKS
from vlops.tasks.base import subject

REQUESTS_PER_TASK = 200
# With fewer images than this, chance alone would look like drift.
LEAST_FOR_REFERENCE = 100


@dataclass(frozen=True)
class Rehearsal:
    # By task, each request's milliseconds.
    latencies: dict[str, NDArray[np.float64]]
    reference: Reference


class BrokenBundleError(VlopsError):
    """The bundle cannot be loaded, or cannot answer."""


def rehearse(bundle: Path, records: Sequence[Record], images: ImageStore) -> Rehearsal:
    samples = {task: _sample(TASKS[task].select(records)) for task in Manifest.read(bundle).tasks}
    requests = {
        task: [
            Request(
                task,
                [images.read(image) for image in TASKS[task].images_of(record)],
                texts[:MAX_TEXTS],
            )
            for record, texts in zip(sample, TASKS[task].requests(sample), strict=True)
        ]
        for task, sample in samples.items()
    }
    try:
        runtime = Runtime(bundle)
        runtime.replay_golden()
        with progress("Trying requests", sum(map(len, requests.values()))) as advance:
            timed = {task: _run(runtime, some, advance) for task, some in requests.items() if some}
    except Exception as error:  # onnxruntime's errors share no narrower root.
        raise BrokenBundleError(str(error)) from None
    reference = {
        task: {signal: make_bins(values) for signal, values in signals.items()}
        for task, (latencies, signals) in timed.items()
        if len(latencies) >= LEAST_FOR_REFERENCE
    }
    return Rehearsal({task: np.array(times) for task, (times, _) in timed.items()}, reference)


def _sample(records: Sequence[Record]) -> list[Record]:
    """Records about different images, picked evenly and the same way each time."""
    shuffled = sorted(records, key=lambda record: digest_of(record.id))
    by_image = {record.images or (subject(record),): record for record in shuffled}
    return [by_image[image] for image in sorted(by_image)[:REQUESTS_PER_TASK]]


def _run(
    runtime: Runtime, requests: list[Request], advance: Advance
) -> tuple[list[float], dict[str, list[float]]]:
    latencies, signals = [], defaultdict(list)
    for request in requests:
        started = time.perf_counter()
        [result] = runtime.answer([request])
        latencies.append((time.perf_counter() - started) * 1000)
        if isinstance(result, VlopsError):
            raise result
        json.dumps(result, allow_nan=False)
        for signal, value in measure(request.images, request.texts, result).items():
            signals[signal].append(value)
        advance()
    return latencies, signals
