"""Installing NVIDIA's Triton into a Python environment of its own, which projects share."""

import logging
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from vlops.core.errors import VlopsError
from vlops.core.files import atomic, digest_of

log = logging.getLogger(__name__)

# Only its tritonserver binary is used, so it is installed without its dependencies.
TRITON_WHEEL = "nvidia-pytriton==0.7.0"
TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:24.10-py3"
OLDEST_GLIBC = (2, 35)
# Under numpy 2 this Triton hands a model zeros in place of its inputs.
NUMPY = "numpy==1.26.4"
# Installed at the versions that vlops itself runs, so that what was scored is what is served.
LIBRARIES = ("onnxruntime", "pi-heif", "pillow", "prometheus-client", "pydantic", "tokenizers")
PYTHON = sysconfig.get_python_version()


@dataclass(frozen=True)
class Triton:
    venv: Path

    @property
    def home(self) -> Path:
        return self.venv / f"lib/python{PYTHON}/site-packages/pytriton/tritonserver"

    @property
    def variables(self) -> dict[str, str]:
        """What makes Triton's Python backend find this environment, and libpython."""
        libraries = (sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH"))
        return {
            "PATH": f"{self.venv / 'bin'}:{os.environ.get('PATH', os.defpath)}",
            "LD_LIBRARY_PATH": ":".join(filter(None, libraries)),
            "PYTHONPATH": "",
        }


def has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).stdout


def install_triton(gpu: bool | None = None) -> Triton:
    """Download Triton, unless the user's cache folder already has it.

    Whether it is for a `gpu` goes by this machine unless it is given, as when an image is built.
    """
    _check_platform()
    for_gpu = has_gpu() if gpu is None else gpu
    swaps = {"onnxruntime": "onnxruntime-gpu[cuda,cudnn]"} if for_gpu else {}
    requirements = [NUMPY, *(f"{swaps.get(name, name)}=={version(name)}" for name in LIBRARIES)]
    python = str(Path(sys.executable).resolve())
    cache = user_cache_path("vlops")
    venv = cache / f"triton-{digest_of([python, TRITON_WHEEL, requirements])[:12]}"
    if not venv.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "triton.lock"):
            if not venv.exists():
                log.info("Downloading Triton and its libraries to %s. This happens once.", venv)
                with atomic(venv) as draft:
                    _build(Triton(draft), requirements)
    return Triton(venv)


def _build(triton: Triton, requirements: list[str]) -> None:
    pip: list[str | Path] = [triton.venv / "bin/python", "-I", "-m", "pip", "install", "--quiet"]
    _run(sys.executable, "-m", "venv", triton.venv)
    _run(*pip, *requirements)
    _run(*pip, "--no-deps", TRITON_WHEEL)
    stub = triton.home / f"python_backend_stubs/{PYTHON}/triton_python_backend_stub"
    shutil.copy(stub, triton.home / "backends/python")


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise VlopsError(
            f"Triton could not be installed:\n{(done.stdout + done.stderr).strip()[-1000:]}\n"
            "Check that pip can reach its package index, then run the command again."
        )


def _check_platform() -> None:
    library, release = platform.libc_ver()
    if library != "glibc" or tuple(map(int, release.split(".")[:2])) < OLDEST_GLIBC:
        raise VlopsError(
            "Triton's binary needs Linux with glibc 2.35 or later. Everything but serving works "
            f"here. To serve, run the image {TRITON_IMAGE} and list it under `replicas` in "
            "environments.yaml, as docs/serving.md describes."
        )
