"""Installing NVIDIA's Triton into a Python environment of its own, which projects share."""

import logging
import os
import platform
import shutil
import subprocess
import sys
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
# That numpy has no wheels for a later one. uv finds such a Python, or else downloads it.
PYTHON = ">=3.11,<3.13"
# Installed at the versions that vlops itself runs, so that what was scored is what is served.
LIBRARIES = ("onnxruntime", "pi-heif", "pillow", "prometheus-client", "pydantic", "tokenizers")
ABOUT_PYTHON = "import sysconfig; print(*sysconfig.get_config_vars('VERSION', 'LIBDIR'))"


@dataclass(frozen=True)
class Triton:
    venv: Path

    @property
    def home(self) -> Path:
        [packages] = self.venv.glob("lib/python3.*/site-packages")
        return packages / "pytriton/tritonserver"

    @property
    def python(self) -> Path:
        return self.venv / "bin/python"

    @property
    def libraries(self) -> Path:
        """A link to the folder that has libpython."""
        return self.venv / "libpython"

    @property
    def variables(self) -> dict[str, str]:
        """What makes Triton's Python backend find this environment, and libpython."""
        libraries = (str(self.libraries), os.environ.get("LD_LIBRARY_PATH"))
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
    cache = user_cache_path("vlops")
    triton = Triton(cache / f"triton-{digest_of([TRITON_WHEEL, PYTHON, requirements])[:12]}")
    # It is a link, so the environment is also made again if its Python has been removed.
    if not triton.python.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "triton.lock"):
            if not triton.python.exists():
                log.info(
                    "Downloading Triton and its libraries to %s, and Python 3.12 if neither that "
                    "nor 3.11 is installed. This happens once.",
                    triton.venv,
                )
                with atomic(triton.venv) as draft:
                    _build(Triton(draft), requirements)
    return triton


def _build(triton: Triton, requirements: list[str]) -> None:
    _run(sys.executable, "-m", "uv", "venv", "--no-project", "--python", PYTHON, triton.venv)
    release, libraries = _run(triton.python, "-I", "-c", ABOUT_PYTHON).split(maxsplit=1)
    if not Path(libraries, f"libpython{release}.so.1.0").exists():
        raise VlopsError(
            f"Triton needs libpython{release}, which is not in {libraries}. Install it, or run "
            f"`{sys.executable} -m uv python install 3.12`. Then run the command again."
        )
    triton.libraries.symlink_to(libraries)
    # pip rather than uv, so that the user's package index and certificates apply.
    pip = (sys.executable, "-m", "pip", "--python", triton.python, "install", "--quiet")
    _run(*pip, *requirements)
    _run(*pip, "--no-deps", TRITON_WHEEL)
    stub = triton.home / f"python_backend_stubs/{release}/triton_python_backend_stub"
    shutil.copy(stub, triton.home / "backends/python")


def _run(*command: str | Path) -> str:
    # With packages on PYTHONPATH, pip would take them for installed.
    variables = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    if done.returncode:
        raise VlopsError(
            f"Triton could not be installed:\n{(done.stdout + done.stderr).strip()[-1000:]}\n"
            "Check that pip can reach its package index, and that Python 3.11 or 3.12 is installed "
            "or can be downloaded. Then run the command again."
        )
    return done.stdout.strip()


def _check_platform() -> None:
    library, release = platform.libc_ver()
    if library != "glibc" or tuple(map(int, release.split(".")[:2])) < OLDEST_GLIBC:
        raise VlopsError(
            "Triton's binary needs Linux with glibc 2.35 or later. Everything but serving works "
            f"here. To serve, run the image {TRITON_IMAGE} and list it under `replicas` in "
            "environments.yaml, as docs/serving.md describes."
        )
