"""The names and tensors that Triton's models, their configuration and their clients agree on."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Every tensor is BYTES, and every input may be left out.
SCHEMA: dict[str, list[dict[str, Any]]] = {
    side: [
        {"name": name, "datatype": "BYTES", "shape": [size], "description": description}
        for name, size, description in tensors
    ]
    for side, tensors in {
        "inputs": [
            ("task", 1, "the task, if the model has several"),
            ("image", -1, "image files, as they are"),
            ("image_base64", -1, "image files in base64, for JSON requests"),
            ("text", -1, "captions or questions, in UTF-8"),
            ("version", 1, "N or NAME@N, to be answered by that version or refused"),
        ],
        "outputs": [
            ("result", 1, "the task's result, as JSON"),
            ("version", 1, "the version that answered, as NAME@N"),
        ],
    }.items()
}
MAX_REQUEST_BYTES = 32 * 2**20
# The task that asks a router or a worker what it has loaded. No real task has a dot in its name.
PROBE = "vlops.probe"
EXPORTER = "vlops.metrics"
# A worker's one input: a JSON header, then the images. Triton batches only requests that have the
# same inputs, and so it can batch them all.
PARTS = "parts"
# A worker's outputs, one of which is empty. A refusal is no error, since Triton drops an error's
# code on its way to the router, which must tell a client's mistake from a model's failure.
WORKER_OUTPUTS = ["result", "refusal"]


def worker_name(model: str, version: int | str) -> str:
    return f"{model}.v{version}"


def to_array(values: Sequence[str | bytes]) -> NDArray[np.object_]:
    return np.array([v.encode() if isinstance(v, str) else v for v in values], dtype=object)


def pack(task: str | None, images: Sequence[bytes], texts: Sequence[str]) -> NDArray[np.object_]:
    return to_array([json.dumps([task, texts]), *images])[None]


def unpack(parts: NDArray[np.object_]) -> tuple[str | None, list[bytes], list[str]]:
    header, *images = parts[0]
    task, texts = json.loads(header)
    return task, images, texts
