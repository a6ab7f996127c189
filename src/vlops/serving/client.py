"""Asking Triton, and telling it what to load."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import tritonclient.grpc as triton
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException

from vlops.core.errors import RefusedError, VlopsError
from vlops.core.settings import Settings
from vlops.serving.triton.protocol import PARTS, PROBE, SCHEMA, pack, to_array
from vlops.tasks import TASKS

if TYPE_CHECKING:
    from vlops.serving.runtime import Request

__all__ = ["SCHEMA", "BusyError", "Client", "DeadModelError", "Tls", "curl_example"]

KEY_HEADER = "admin-key"
ASK_SECONDS = 120
PROBE_SECONDS = 30
CONNECT_SECONDS = 2
LOAD_SECONDS = 900


class DeadModelError(VlopsError):
    """A model's process has died. Triton goes on calling the model ready."""


class BusyError(VlopsError):
    """No answer came in time."""


class Tls(Settings):
    """PEM files. `ca` signed the servers' certificate; the other two identify this machine."""

    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    # The name in the servers' certificate, if it is not the one that they are reached by.
    server_name: str | None = None


class Client:
    """One Triton server, over gRPC. Model control sent over HTTP would stall its other requests."""

    def __init__(self, address: str, key: str | None = None, tls: Tls | None = None) -> None:
        self.address = address
        self._admin = {f"triton-grpc-protocol-{KEY_HEADER}": key or ""}
        options: list[tuple[str, Any]] = [
            ("grpc.max_send_message_length", -1),
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            # A shared connection would remember that a restarted server was down.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if tls and tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        files = (tls.ca, tls.key, tls.certificate) if tls else ()
        self._triton = triton.InferenceServerClient(
            address, False, tls is not None, *files, channel_args=options
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._triton.close()

    def ask(self, model: str, request: "Request", version: int | None = None) -> dict[str, Any]:
        """The task's result, and under "version" the NAME@N that gave it."""
        inputs: dict[str, Sequence[str | bytes]] = {
            "task": [request.task] if request.task else [],
            "image": request.images,
            "text": request.texts,
            "version": [] if version is None else [str(version)],
        }
        # Triton drops a request with no inputs before the model can say what it takes.
        arrays = {name: to_array(v) for name, v in inputs.items() if v or name == "text"}
        outputs = self._infer(model, arrays, ASK_SECONDS)
        return json.loads(outputs["result"]) | {"version": outputs["version"].decode()}

    def probe_router(self, model: str) -> Any:
        """The routing that a real request meets, and what each worker behind it reports."""
        return json.loads(self._infer(model, {"task": to_array([PROBE])}, PROBE_SECONDS)["result"])

    def probe_worker(self, name: str) -> dict[str, str]:
        """The `bundle` that a worker has loaded, and its `device`."""
        return json.loads(self._infer(name, {PARTS: pack(PROBE, [], [])}, PROBE_SECONDS)["result"])

    def is_up(self) -> bool:
        try:
            return self._triton.is_server_live(client_timeout=CONNECT_SECONDS)
        except InferenceServerException:
            return False

    def loaded(self) -> set[str]:
        with self._explained():
            index = self._triton.get_model_repository_index(self._admin, False, PROBE_SECONDS)
        return {model.name for model in index.models if model.state == "READY"}

    def load(self, name: str) -> None:
        with self._explained():
            self._triton.load_model(name, self._admin, client_timeout=LOAD_SECONDS)

    def unload(self, name: str) -> None:
        with self._explained():
            self._triton.unload_model(name, self._admin, client_timeout=LOAD_SECONDS)

    def _infer(self, model: str, arrays: Mapping[str, NDArray], seconds: float) -> dict[str, bytes]:
        inputs = [
            triton.InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        with self._explained():
            answer = self._triton.infer(model, inputs, client_timeout=seconds)
        return {out.name: answer.as_numpy(out.name).item() for out in answer.get_response().outputs}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            # Triton follows a Python exception with its traceback.
            message = error.message().partition("\n\nAt:")[0]
            status = error.status().removeprefix("StatusCode.")
            if status == "INVALID_ARGUMENT" and not message.startswith("load failed"):
                raise RefusedError(message) from None
            kind = BusyError if status == "DEADLINE_EXCEEDED" else VlopsError
            if "is not healthy" in message:
                kind = DeadModelError
            elif "is restricted" in message:
                message = "the key is wrong. Set the variable that `key_variable` names."
            elif "Request for unknown model" in message:
                message = "that model is not live. `vlops status` shows what is."
            raise kind(f"Triton at {self.address}: {message}") from None


def curl_example(model: str, task: str, address: str = "localhost:8000") -> str:
    """A shell command that asks about photo.jpg. The body is piped, as it may be long."""
    example = TASKS[task]
    photos = ([], ["photo.jpg"], ["left.jpg", "right.jpg"])[example.images_asked]
    inputs = ",\n".join(
        "  " + json.dumps({"name": name, "datatype": "BYTES", "shape": [len(data)], "data": data})
        for name, data in (
            ("task", [task]),
            ("text", example.example),
            ("image_base64", [f"$(base64 -w0 {photo})" for photo in photos]),
        )
        if data
    )
    url = f"http://{address}/v2/models/{model}/infer"
    return f'curl -s {url} --data-binary @- <<END\n{{"inputs": [\n{inputs}\n]}}\nEND'
