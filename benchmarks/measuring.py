"""Timing vlops and a peer: at `small` on a CPU, and at `base` where there is a GPU."""

import multiprocessing
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from results import record
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vlops.orchestration.local import keep_freed_memory
from vlops.training.device import best_device, uses_bf16

DEVICE, CPU = best_device(), torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
SIZE = "base" if ON_GPU else "small"
# Ends a result's name, so that each kind of machine keeps its own.
WHERE = f" ({torch.cuda.get_device_name()})" if ON_GPU else " (AVX-512)" * uses_bf16(DEVICE)


class Measured(NamedTuple):
    seconds: float
    # At its peak: the GPU's memory, or else the process's.
    gib: float
    result: Any


def timed(work: Callable[[], Any]) -> Measured:
    torch.accelerator.synchronize() if ON_GPU else None
    started = time.perf_counter()
    result = work()
    torch.accelerator.synchronize() if ON_GPU else None
    seconds = time.perf_counter() - started
    return Measured(seconds, torch.cuda.max_memory_allocated() / 2**30 or peak_gib(), result)


def peak_gib(process: int | str = "self") -> float:
    """`getrusage` would start from the parent's peak."""
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


def timed_command(command: list[Any], stdin: Any = None) -> Measured:
    """GNU time stands between, or the peak would start from that of this process."""
    run = partial(subprocess.run, stdin=stdin, capture_output=True, text=True)
    seconds, _, done = timed(partial(run, ["time", "--format=\\n%M", *command]))
    assert done.returncode == 0, done.stderr
    return Measured(seconds, int(done.stderr.split()[-1]) / 2**20, done.stdout)


def apart(work: Callable[..., Any], *args: Any) -> Any:
    """In a new process, so that its peak memory is its own, and nothing is warm."""
    keep_freed_memory()  # As a stage does. The peers gain from it too.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *args).result()


def operations(work: Callable[[], Any]) -> int:
    """In its matrix products and convolutions. The counter cannot see into fused attention."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large product. On AMD's CPUs oneDNN can be twice torch's default."""
    side = 2048 if device == CPU else 8192
    square = torch.randn(side, side, device=device, dtype=dtype)
    inputs = [square, square.to_mkldnn()] if device == CPU else [square]
    product = partial(torch.nn.functional.linear, weight=square)
    return 2 * side**3 / min(timed(partial(product, one)).seconds for one in inputs * 6)


def share_of_limit(
    work: float, seconds: float, device: torch.device = DEVICE, bf16: bool = False
) -> float:
    return work / seconds / matmul_rate(device, torch.bfloat16 if bf16 else torch.float32)


def compare(
    name: str,
    ours: Measured,
    peer: Measured,
    *,
    count: int,
    unit: str,
    target: str,
    command: str,
    work: float,
    as_trained: bool = True,
) -> None:
    """Record the rates at which each did `count` things. Ours did `work` operations in all.

    They ran on training's device and at its precision, or else on the CPU in float32.
    """
    device, bf16 = (DEVICE, uses_bf16(DEVICE)) if as_trained else (CPU, False)
    record(
        name + WHERE * as_trained,
        ours=count / ours.seconds,
        peer=count / peer.seconds,
        unit=f"{unit}/s",
        ratio=peer.seconds / ours.seconds,
        target=target,
        command=command,
        ours_gib=ours.gib,
        peer_gib=peer.gib,
        matmul_share=share_of_limit(work, ours.seconds, device, bf16),
    )
