"""Answering requests from a bundle: the same code behind `vlops predict` and inside Triton."""

import base64
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlops.core.errors import RefusedError, UsageError, VlopsError, unknown
from vlops.core.images import decode_image
from vlops.core.preprocessing import Wording, squash
from vlops.serving.bundle import GOLDEN_IMAGE, Manifest, bundle_digest
from vlops.serving.graphs import Graphs
from vlops.serving.sessions import Device
from vlops.tasks import TASKS
from vlops.tasks.base import Encoded, Query, Result, Task

MAX_IMAGES = 64
MAX_TEXTS = 256
MAX_PAIRS = 1024
MAX_TEXT_CHARACTERS = 10_000
SURROGATE = re.compile(r"[\ud800-\udfff]")
# In int8, a last digit that differs between two kinds of CPU grows into a rounding step.
GOLDEN_TOLERANCE = {"float32": 5e-3, "int8": 0.1}


@dataclass(frozen=True)
class Request:
    # May be left out when the bundle has one task.
    task: str | None = None
    images: Sequence[bytes] = ()
    texts: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class _Image:
    pixels: NDArray[np.uint8]
    size: tuple[int, int]


@dataclass(frozen=True)
class _Accepted:
    task: Task
    images: list[_Image]
    texts: Sequence[str]


class Runtime:
    def __init__(self, folder: Path, device: Device = "auto") -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.digest = bundle_digest(folder)
        self.graphs = Graphs(folder, self.manifest, device)
        self._last_texts: dict[Task, dict[Wording, Encoded]] = {}

    def answer(self, requests: Sequence[Request]) -> list[Result | VlopsError]:
        """Answer requests as one batch. A bad request gets an error and harms no other."""
        outcomes: dict[int, Result | VlopsError] = {}
        accepted: dict[int, _Accepted] = {}
        # Several requests are often about one photo.
        decode = cache(self._decode)
        for row, request in enumerate(requests):
            try:
                accepted[row] = self._accept(request, decode)
            except VlopsError as error:
                outcomes[row] = error
        for task in {request.task for request in accepted.values()}:
            batch = {row: request for row, request in accepted.items() if request.task is task}
            outcomes.update(zip(batch, self._run(task, list(batch.values())), strict=True))
        return [outcomes[row] for row in range(len(requests))]

    def replay_golden(self) -> None:
        """Refuse to go on if this machine does not give the results that export gave."""
        self.graphs.open_all()  # So that no request has to wait for it.
        image = (self.folder / GOLDEN_IMAGE).read_bytes()
        for golden in self.manifest.golden:
            [result] = self.answer([golden_request(golden.task, image, golden.text)])
            if not _close(result, golden.result, GOLDEN_TOLERANCE[self.manifest.precision]):
                raise RefusedError(
                    f"The bundle's golden {golden.task} request gives another result here than at "
                    f"export, which used {self.manifest.libraries}. Install those versions."
                )

    def _accept(self, request: Request, decode: Callable[[bytes], _Image]) -> _Accepted:
        task = self._task(request.task)
        images, texts = len(request.images), len(request.texts)
        if not task.accepts(images, texts):
            raise UsageError(
                f"{task.name} takes {task.takes}, but got {images} images and {texts} texts."
            )
        if images > MAX_IMAGES or texts > MAX_TEXTS or images * texts > MAX_PAIRS:
            raise RefusedError(
                f"A request may hold {MAX_IMAGES} images, {MAX_TEXTS} texts and {MAX_PAIRS} "
                "pairs of the two. Split this one."
            )
        check_texts(request.texts)
        task.check(request.texts)
        decoded = []
        for number, data in enumerate(request.images, 1):
            try:
                decoded.append(decode(bytes(data)))
            except RefusedError as error:
                raise RefusedError(f"Image {number}: {error}") from None
        return _Accepted(task, decoded, request.texts)

    def _decode(self, data: bytes) -> _Image:
        picture = decode_image(data)
        return _Image(squash(picture, self.manifest.image_size), picture.size)

    def _task(self, name: str | None) -> Task:
        tasks = self.manifest.tasks
        if name is None and len(tasks) > 1:
            raise UsageError(f"This model has several tasks. Name one: {', '.join(tasks)}.")
        if name is not None and name not in tasks:
            raise unknown("task", name, tasks)
        return TASKS[name or tasks[0]]

    def _run(self, task: Task, requests: Sequence[_Accepted]) -> list[Result]:
        graphs = self.graphs.serving(task.name)
        distinct = {one: one.pixels for request in requests for one in request.images}
        images = dict(zip(distinct, graphs.encode_pixels(list(distinct.values())), strict=True))
        wordings = [task.wordings(request.texts) for request in requests]
        texts = self._encode_texts(graphs, task, [one for some in wordings for one in some])
        queries = [
            Query(
                [images[one] for one in r.images],
                [texts[one] for one in w],
                r.texts,
                [one.size for one in r.images],
            )
            for r, w in zip(requests, wordings, strict=True)
        ]
        results = task.answer(graphs, queries)
        for query, result in zip(queries, results, strict=True):
            if any(text.truncated for text in query.texts):
                result["truncated"] = True
        return results

    def _encode_texts(
        self, graphs: Graphs, task: Task, texts: Sequence[Wording]
    ) -> dict[Wording, Encoded]:
        """The last batch's are kept, since a client sends the same labels with every image."""
        known = self._last_texts.get(task, {})
        new = [text for text in dict.fromkeys(texts) if text not in known]
        known = known | dict(zip(new, graphs.encode_texts(new), strict=True))
        self._last_texts[task] = wanted = {text: known[text] for text in texts}
        return wanted


def check_texts(texts: Sequence[str]) -> None:
    for number, text in enumerate(texts, 1):
        if not text.strip() or len(text) > MAX_TEXT_CHARACTERS:
            raise RefusedError(f"Text {number} needs 1 to {MAX_TEXT_CHARACTERS} characters.")
        if SURROGATE.search(text):
            raise RefusedError(f"Text {number} is not valid Unicode.")


def golden_request(task: str, image: bytes, text: str) -> Request:
    example = TASKS[task].example
    return Request(task, [image] * TASKS[task].images_asked, [text, *example[1:]][: len(example)])


def _close(got: Any, expected: Any, tolerance: float) -> bool:
    """Whether two results have the same shape, numbers and pixels. Labels that tie may swap."""
    close = partial(_close, tolerance=tolerance)
    if isinstance(expected, dict):
        fits = isinstance(got, dict) and all(close(got.get(k), v) for k, v in expected.items())
        if fits and "png" in expected:
            gaps = _pixels(got["png"]) - _pixels(expected["png"])
            return bool(np.abs(gaps).mean() <= tolerance)
        return fits
    if isinstance(expected, list) and isinstance(got, list):
        # A region whose confidence is at the cut may be given or not.
        are_regions = any(isinstance(one, dict) and "box" in one for one in (*got, *expected))
        fits = abs(len(got) - len(expected)) <= are_regions
        return fits and all(map(close, got, expected))
    if isinstance(expected, float):
        return isinstance(got, float) and abs(got - expected) <= tolerance
    return type(got) is type(expected)


def _pixels(png: str) -> NDArray[np.float64]:
    return np.asarray(decode_image(base64.b64decode(png))) / 255
