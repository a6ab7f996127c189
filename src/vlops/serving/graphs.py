"""A bundle's three ONNX graphs: they encode images, encode texts, and fuse pairs of the two."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from vlops.core.errors import VlopsError
from vlops.core.preprocessing import pad, to_tokens
from vlops.serving.bundle import TOKENIZER, Manifest
from vlops.tasks.base import Encoded

Device = Literal["auto", "cpu", "cuda"]

CUDA = "CUDAExecutionProvider"
# The most rows that each graph is given at once. Export checks these sizes.
MAX_BATCH = {"image": 16, "text": 64, "pair": 128}


class Graphs:
    def __init__(self, folder: Path, manifest: Manifest, device: Device = "auto") -> None:
        self.labels: Mapping[str, Sequence[str]] = manifest.labels
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        self._int8 = manifest.precision == "int8"
        if self._int8 and device == "cuda":
            raise VlopsError("An int8 bundle runs on CPUs. Set `device: cpu`, or use float32.")
        self._sessions = {
            name: open_graph(
                folder / f"{name}.onnx",
                "cpu" if self._int8 else device,
                shared=self._int8 and name == "image",
            )
            for name in MAX_BATCH
        }
        self._threads = ThreadPoolExecutor(min(MAX_BATCH["image"], os.cpu_count() or 1))

    @property
    def device(self) -> Device:
        return "cuda" if CUDA in self._sessions["image"].get_providers() else "cpu"

    def encode_pixels(self, images: Sequence[NDArray[np.uint8]]) -> list[Encoded]:
        size, each = (1, self._threads.map) if self._int8 else (MAX_BATCH["image"], map)

        def encode(start: int) -> Iterable[Encoded]:
            pixels = np.stack(images[start : start + size])
            return map(Encoded, *self._sessions["image"].run(None, {"pixels": pixels}))

        return [image for some in each(encode, range(0, len(images), size)) for image in some]

    def encode_texts(self, texts: Sequence[str]) -> list[Encoded]:
        tokens = [np.array(text.ids, np.int64) for text in to_tokens(self.tokenizer, texts)]
        encoded: dict[int, Encoded] = {}
        for rows in _batches([len(ids) for ids in tokens], MAX_BATCH["text"]):
            ids, mask = pad([tokens[row] for row in rows])
            outputs = self._sessions["text"].run(None, {"ids": ids, "mask": mask})
            for row, states, embedding in zip(rows, *outputs, strict=True):
                encoded[row] = Encoded(states[: len(tokens[row])], embedding)
        return [encoded[row] for row in range(len(texts))]

    def fuse(self, head: str, pairs: Sequence[tuple[Encoded, Encoded]]) -> NDArray[np.float32]:
        logits: dict[int, NDArray[np.float32]] = {}
        for rows in _batches([len(text.states) for _, text in pairs], MAX_BATCH["pair"]):
            slots: dict[Encoded, int] = {}
            image_index = [slots.setdefault(pairs[row][0], len(slots)) for row in rows]
            text_states, mask = pad([pairs[row][1].states for row in rows])
            inputs = {
                "image_states": np.stack([image.states for image in slots]),
                "image_index": np.array(image_index, np.int64),
                "text_states": text_states,
                "mask": mask,
            }
            logits.update(zip(rows, self._sessions["pair"].run([head], inputs)[0], strict=True))
        return np.array([logits[row] for row in range(len(pairs))], np.float32)


def open_graph(path: Path, device: Device, shared: bool = False) -> onnxruntime.InferenceSession:
    """A `shared` graph is run by several threads at once."""
    options = onnxruntime.SessionOptions()
    # The graphs take turns, and one's idle threads must not spin on the cores that the next needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0" if shared else "1")
    use_cuda = device != "cpu" and CUDA in onnxruntime.get_available_providers()
    # TF32 would move results away from the ones that were scored.
    providers = [(CUDA, {"use_tf32": 0})] if use_cuda else []
    session = onnxruntime.InferenceSession(path, options, [*providers, "CPUExecutionProvider"])
    if device == "cuda" and CUDA not in session.get_providers():
        raise VlopsError(
            "A GPU was asked for, but onnxruntime cannot use one here. "
            "Check `nvidia-smi`, and that onnxruntime-gpu is installed in place of onnxruntime."
        )
    session.disable_fallback()
    return session


def _batches(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Row numbers, batched by length so that little is padded."""
    rows = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [rows[start : start + size] for start in range(0, len(rows), size)]
