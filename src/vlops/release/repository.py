"""Triton's model repository, in a folder or on S3.

NAME/ is the router, whose config.pbtxt holds the routing, so one write switches versions.
NAME.v3/ is the worker of version 3, and is never changed. NAME.owner names their ledger.
"""

import hashlib
import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.core.files import atomic
from vlops.serving import triton
from vlops.serving.bundle import MANIFEST, RUNTIME
from vlops.serving.triton.protocol import EXPORTER, PARTS, SCHEMA, WORKER_OUTPUTS, worker_name

CONFIG = "config.pbtxt"
# Triton's own version numbers go unused. With 0, nobody takes one for a version of vlops's.
FOLDER = "0"
MAX_BATCH_SIZE = 32
# Triton's Python backend starts a process for each model, so each has its own `vlops`.
USE_BUNDLED_RUNTIME = f"""\
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "bundle/{RUNTIME}"))
"""


class Repository:
    def __init__(self, address: str) -> None:
        self.address = address
        options: dict[str, Any] = {"use_listings_cache": False}
        # Triton's way to name an S3 service other than Amazon's.
        if custom := re.fullmatch(r"s3://(https?://[^/]+:\d+)/(.+)", address):
            address, options["endpoint_url"] = f"s3://{custom[2]}", custom[1]
        try:
            self._files, self._root = fsspec.url_to_fs(address, **options)
        except ImportError:
            raise UsageError(f"{address} needs S3 support: pip install 'vlops[s3]'.") from None

    def create(self) -> None:
        """Triton does not start on a repository that is not there, and S3 has no empty folders."""
        if not self._has(""):
            self.write_exporter()

    def claim(self, model: str, owner: str) -> None:
        """Refuse to touch a model of this name that somebody else put here."""
        mark = f"{model}.owner"
        if not self._has(mark) and not self._has(model):
            self._write(mark, owner.encode())
        elif not self._has(mark) or self._read(mark) != owner.encode():
            raise RefusedError(
                f"{self.address} has a model named {model} that belongs to another team, ledger "
                "or environment. Use that ledger ($VLOPS_LEDGER), or another repository."
            )

    def names(self) -> set[str]:
        return {PurePosixPath(path).name for path in self._do("ls", self._root, detail=False)}

    def has_worker(self, model: str, version: int) -> bool:
        name = worker_name(model, version)
        return self._has(f"{name}/{CONFIG}") and self._has(f"{name}/{FOLDER}/bundle/{MANIFEST}")

    def routing(self, model: str) -> dict[str, Any] | None:
        """What a replica that starts now would serve."""
        if not self._has(f"{model}/{CONFIG}"):
            return None
        config = text_format.Parse(self._read(f"{model}/{CONFIG}"), ModelConfig())
        return json.loads(config.parameters["vlops"].string_value)

    def tasks(self, model: str, version: int) -> list[str]:
        manifest = self._read(f"{worker_name(model, version)}/{FOLDER}/bundle/{MANIFEST}")
        return json.loads(manifest)["tasks"]

    def altered_files(self, model: str, version: int, bundle: str) -> list[str]:
        """Those of a worker's files that are not as in the bundle with this digest."""
        folder = f"{worker_name(model, version)}/{FOLDER}/bundle"

        def differs(name: str, digest: str) -> bool:
            path = f"{folder}/{name}"
            return not self._has(path) or hashlib.sha256(self._read(path)).hexdigest() != digest

        if differs(MANIFEST, bundle):
            return [MANIFEST]
        files = json.loads(self._read(f"{folder}/{MANIFEST}"))["files"]
        return [name for name, digest in files.items() if differs(name, digest)]

    def write_worker(self, bundle: Path, settings: dict[str, Any]) -> None:
        name = worker_name(settings["model"], settings["version"])
        self._do("put", f"{bundle}/", f"{self._root}/{name}/{FOLDER}/bundle/", recursive=True)
        config = {
            "max_batch_size": MAX_BATCH_SIZE,
            "dynamic_batching": {},
            "input": [_tensor(PARTS, [-1], allow_ragged_batch=True)],
            "output": [_tensor(output, [1]) for output in WORKER_OUTPUTS],
        }
        self._write_model(name, "worker", config, settings, USE_BUNDLED_RUNTIME)

    def write_router(self, model: str, routing: dict[str, Any]) -> None:
        config = {
            "input": [_tensor(t["name"], t["shape"], optional=True) for t in SCHEMA["inputs"]],
            "output": [_tensor(t["name"], t["shape"]) for t in SCHEMA["outputs"]],
        }
        self._write_model(model, "router", config, routing)

    def write_exporter(self) -> None:
        if not self._has(f"{EXPORTER}/{CONFIG}"):
            tensors = [_tensor("unused", [1])]
            self._write_model(EXPORTER, "exporter", {"input": tensors, "output": tensors}, {})

    def remove(self, name: str) -> None:
        # Without its configuration, whatever is left of the folder does not count as a model.
        for path in (f"{name}/{CONFIG}", name):
            if self._has(path):
                self._do("rm", f"{self._root}/{path}", recursive=True)

    def _write_model(
        self, name: str, module: str, config: dict[str, Any], settings: Any, prelude: str = ""
    ) -> None:
        code = {file.name: file.read_bytes() for file in Path(triton.__file__).parent.glob("*.py")}
        code["model.py"] = f"{prelude}from .{module} import TritonPythonModel\n".encode()
        for file, data in code.items():
            self._write(f"{name}/{FOLDER}/{file}", data)
        config = config | {
            "backend": "python",
            # One process, which picks its device itself.
            "instance_group": [{"kind": "KIND_CPU", "count": 1}],
            "version_policy": {"specific": {"versions": [FOLDER]}},
            "parameters": {"vlops": {"string_value": json.dumps(settings)}},
        }
        text = text_format.MessageToString(json_format.ParseDict(config, ModelConfig()))
        self._write(f"{name}/{CONFIG}", text.encode())

    def _do(self, operation: str, *args: Any, **options: Any) -> Any:
        try:
            return getattr(self._files, operation)(*args, **options)
        except Exception as error:  # S3's client is optional, and its errors are not OSErrors.
            raise VlopsError(f"The model repository {self.address} failed: {error}") from None

    def _has(self, path: str) -> bool:
        return self._do("exists", f"{self._root}/{path}")

    def _read(self, path: str) -> bytes:
        return self._do("cat_file", f"{self._root}/{path}")

    def _write(self, path: str, data: bytes) -> None:
        if "://" in self.address:
            self._do("pipe_file", f"{self._root}/{path}", data)
        else:
            with atomic(Path(self._root, path)) as draft:
                draft.write_bytes(data)


def worker_versions(model: str, names: set[str]) -> set[int]:
    """The versions of `model` that these Triton models hold."""
    pattern = re.escape(worker_name(model, "")) + r"(\d+)"
    return {int(match[1]) for name in names if (match := re.fullmatch(pattern, name))}


def _tensor(name: str, dims: list[int], **options: bool) -> dict[str, Any]:
    return {"name": name, "data_type": "TYPE_STRING", "dims": dims, **options}
