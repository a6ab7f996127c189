"""Opening and running one ONNX graph."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import onnxruntime
from numpy.typing import NDArray

from vlops.core.errors import VlopsError

Device = Literal["auto", "cpu", "cuda"]
Session: TypeAlias = onnxruntime.InferenceSession

CUDA = "CUDAExecutionProvider"
# The most rows that each kind of graph is given at once. Export checks these sizes.
MAX_BATCH = {"image": 16, "text": 64, "pair": 128, "decoder": 32}


def run_graph(
    session: Session,
    inputs: Mapping[str, NDArray],
    outputs: Sequence[str] | None = None,
) -> list[NDArray]:
    """A graph is given those of the inputs that it has a use for."""
    return session.run(outputs, {one.name: inputs[one.name] for one in session.get_inputs()})


def open_graph(path: Path, device: Device, threads: int = 0) -> Session:
    """With no number of `threads`, it uses every core."""
    options = onnxruntime.SessionOptions()
    # The graphs take turns, and one's idle threads must not spin on the cores that the next needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.intra_op_num_threads = threads
    use_cuda = device != "cpu" and CUDA in onnxruntime.get_available_providers()
    # TF32 would move results away from the ones that were scored.
    providers = [(CUDA, {"use_tf32": 0})] if use_cuda else []
    session = Session(path, options, [*providers, "CPUExecutionProvider"])
    if device == "cuda" and CUDA not in session.get_providers():
        raise VlopsError(
            "A GPU was asked for, but onnxruntime cannot use one here. "
            "Check `nvidia-smi`, and that onnxruntime-gpu is installed in place of onnxruntime."
        )
    session.disable_fallback()
    return session


def by_length(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Row numbers, batched by length so that little is padded."""
    rows = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [rows[start : start + size] for start in range(0, len(rows), size)]
