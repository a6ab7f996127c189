"""Asking a version questions, from its bundle or through an environment's Triton."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.core.files import atomic
from vlops.core.project import Project
from vlops.core.settings import OneOrMany, Settings, listed, split_ref
from vlops.evaluation.showing.drawing import SUFFIXES, check_drawable, draw_result
from vlops.evaluation.showing.targets import check_target
from vlops.evaluation.versions import fetch_bundle
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version
from vlops.release.state import read_state
from vlops.serving.bundle import Manifest
from vlops.serving.runtime import Request, Runtime
from vlops.tasks.base import Result

LINES_AT_ONCE = 32

Ask = Callable[[Sequence[Request]], list[Result | VlopsError]]


class Line(Settings):
    id: str | int | None = None
    task: str | None = None
    image: OneOrMany = []
    text: OneOrMany = []


def predict(
    project: Project,
    ref: str,
    task: str | None = None,
    images: Sequence[Path | str] = (),
    texts: Sequence[str] = (),
    environment: str | None = None,
    draw: Path | str | None = None,
) -> Result:
    """The result of one request. `draw` is an image file in which to show it."""
    files = [Path(image) for image in listed(images)]
    if draw is not None:
        check_target(Path(draw), SUFFIXES, files)
        if task := task or _only_task(project, ref, environment):
            check_drawable(task)
    request = Request(task, [file.read_bytes() for file in files], listed(texts))
    [result] = _open(project, ref, environment)([request])
    if isinstance(result, VlopsError):
        raise result
    if draw is not None:
        with atomic(Path(draw)) as draft:
            draw_result(str(task), result, request.images, request.texts).save(draft, quality=92)
    return result


def predict_file(
    project: Project, ref: str, file: Path, task: str | None = None, environment: str | None = None
) -> Iterator[Result]:
    """A result, or an `error`, for each line. Images are relative to the file's folder."""
    with file.open("rb") as opened:
        ask = _open(project, ref, environment)
        lines = ((number, line) for number, line in enumerate(opened, 1) if line.strip())
        for batch in batched(lines, LINES_AT_ONCE):
            results: dict[int, dict[str, Any]] = {number: {"line": number} for number, _ in batch}
            requests = {}
            for number, data in batch:
                try:
                    line = Line.parse(json.loads(data), "The line")
                    results[number]["id"] = line.id
                    images = [(file.parent / name).read_bytes() for name in line.image]
                    requests[number] = Request(line.task or task, images, line.text)
                except (VlopsError, OSError, ValueError) as error:
                    results[number]["error"] = str(error)
            for number, result in zip(requests, ask(list(requests.values())), strict=True):
                results[number] |= (
                    {"error": str(result)} if isinstance(result, VlopsError) else result
                )
            yield from results.values()


def _only_task(project: Project, ref: str, environment: str | None) -> str | None:
    """What a request that names no task gets, unless it is refused."""
    ledger, (model, number) = Ledger.of(project), split_ref(ref)
    if environment and not number and (live := read_state(ledger, environment, model).live):
        ref = f"{model}@{live}"
    tasks = Manifest.read(project.store.fetch(find_version(ledger, ref).bundle_key)).tasks
    return tasks[0] if len(tasks) == 1 else None


def _open(project: Project, ref: str, environment: str | None) -> Ask:
    if environment is None:
        version = find_version(Ledger.of(project), ref)
        runtime = Runtime(fetch_bundle(project, version))
        return lambda requests: [
            result if isinstance(result, VlopsError) else result | {"version": version.ref}
            for result in runtime.answer(requests)
        ]

    from vlops.release.environments import connect

    client, (model, number) = connect(project, environment), split_ref(ref)

    def ask_one(request: Request) -> Result | VlopsError:
        try:
            return client.ask(model, request, number)
        except (RefusedError, UsageError) as error:
            return error

    return lambda requests: list(map(ask_one, requests))
