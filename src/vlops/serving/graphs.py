"""A bundle's ONNX graphs: they encode images, encode texts, and fuse pairs of the two."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from vlops.core.errors import VlopsError
from vlops.core.preprocessing import Wording, pad, to_tokens
from vlops.serving.bundle import TOKENIZER, Manifest
from vlops.serving.generating import Generator
from vlops.serving.sessions import CUDA, MAX_BATCH, Device, by_length, open_graph, run_graph
from vlops.tasks.base import NOTHING, Encoded

CORES = min(os.cpu_count() or 1, MAX_BATCH["image"])


class Graphs:
    def __init__(self, folder: Path, manifest: Manifest, device: Device = "auto") -> None:
        self.labels: Mapping[str, Sequence[str]] = manifest.labels
        self.embedding_scale = manifest.embedding_scale
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        if manifest.precision == "int8":
            if device == "cuda":
                raise VlopsError("An int8 bundle runs on CPUs. Set `device: cpu`, or use float32.")
            device = "cpu"
        self._sessions = {file.stem: open_graph(file, device) for file in folder.glob("*.onnx")}
        spreads = self.device == "cpu" and "image" in self._sessions
        # Opened when it is first wanted, which a command about one photo is spared.
        one_core = cache(partial(open_graph, folder / "image.onnx", "cpu", 1))
        self._one_core = one_core if spreads else None
        self._tasks = manifest.tasks
        self._task: dict[str, NDArray] = {}
        generator = Generator(self._sessions, self.tokenizer, manifest)
        self.write, self.draw = generator.write, generator.draw
        self._cores = ThreadPoolExecutor(CORES)

    @property
    def device(self) -> Device:
        return "cuda" if CUDA in next(iter(self._sessions.values())).get_providers() else "cpu"

    def open_all(self) -> None:
        if self._one_core:
            self._one_core()

    def serving(self, task: str) -> Self:
        """The graphs as one task uses them. Some encoders are told what the task is."""
        view = copy(self)
        view._task = {"task": np.array([self._tasks.index(task)])}
        return view

    def encode_pixels(self, images: Sequence[NDArray[np.uint8]]) -> list[Encoded]:
        def encode(session: Any, some: Sequence[NDArray[np.uint8]]) -> Iterable[Encoded]:
            inputs = {"pixels": np.stack(some), **self._task}
            return map(_without_padding, *run_graph(session, inputs))

        if "image" not in self._sessions:
            return [Encoded(pixels, NOTHING.embedding) for pixels in images]
        # On a CPU, an image for each core is a fifth quicker than all cores on one batch. Only the
        # images that are left over get all the cores, one at a time, which int8 needs anyway.
        size = 1 if self._one_core else MAX_BATCH["image"]
        batches = [images[start : start + size] for start in range(0, len(images), size)]
        spread = len(images) - len(images) % CORES if self._one_core else 0
        encoded: list[Iterable[Encoded]] = []
        if self._one_core and spread:
            encoded += self._cores.map(partial(encode, self._one_core()), batches[:spread])
        encoded += (encode(self._sessions["image"], batch) for batch in batches[spread:])
        return list(chain.from_iterable(encoded))

    def encode_texts(self, texts: Sequence[Wording]) -> list[Encoded]:
        encodings = to_tokens(self.tokenizer, texts)
        tokens = [np.array(text.ids, np.int64) for text in encodings]
        encoded = {row: (ids, NOTHING.embedding) for row, ids in enumerate(tokens)}
        if session := self._sessions.get("text"):
            for rows in by_length(list(map(len, tokens)), MAX_BATCH["text"]):
                ids, mask = pad([tokens[row] for row in rows])
                outputs = run_graph(session, {"ids": ids, "mask": mask, **self._task})
                for row, states, embedding in zip(rows, *outputs, strict=True):
                    encoded[row] = states[: len(tokens[row])], embedding
        return [
            Encoded(*encoded[row], None, text.offsets, bool(text.overflowing))
            for row, text in enumerate(encodings)
        ]

    def fuse(self, head: str, pairs: Sequence[tuple[Encoded, Encoded]]) -> NDArray[np.float32]:
        outputs: dict[int, NDArray[np.float32]] = {}
        # A head that reads a decoder has a graph to itself, since a graph is always run whole.
        name, kind = (head, "decoder") if head in self._sessions else ("pair", "pair")
        # The two pairs of a text about two images have one length, and so stay side by side.
        for rows in by_length([len(text.states) for _, text in pairs], MAX_BATCH[kind]):
            images: dict[Encoded, int] = {}
            image_index = [images.setdefault(pairs[row][0], len(images)) for row in rows]
            texts = [pairs[row][1] for row in rows]
            inputs: dict[str, NDArray] = {
                "image_index": np.array(image_index, np.int64),
                "image_embeddings": np.stack([image.embedding for image in images]),
                "text_embeddings": np.stack([text.embedding for text in texts]),
            }
            inputs["text_states"], inputs["mask"] = pad([text.states for text in texts])
            inputs["image_states"], inputs["image_mask"] = pad([image.states for image in images])
            if boxes := [image.boxes for image in images if image.boxes is not None]:
                inputs["boxes"], _ = pad(boxes)
            [output] = run_graph(self._sessions[name], inputs, [head])
            outputs.update(zip(rows, output, strict=True))
        return np.array([outputs[row] for row in range(len(pairs))], np.float32)


def _without_padding(
    states: NDArray, embedding: NDArray, boxes: NDArray | None = None, real: NDArray | None = None
) -> Encoded:
    if boxes is None or real is None:
        return Encoded(states, embedding, boxes)
    return Encoded(states[real], embedding, boxes[real])
