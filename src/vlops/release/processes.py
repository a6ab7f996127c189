"""Running a server as a child process that never outlives this one."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vlops.core.errors import VlopsError
from vlops.release.settings import FILE, Ports

START_SECONDS = 900
STOP_SECONDS = 15
PR_SET_PDEATHSIG = 1
# The field of /proc/PID/stat, after the program's name, that has the address of its arguments.
ARGUMENTS_AT = 45


def pick_free_ports() -> Ports:
    with ExitStack() as stack:
        sockets = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for name in Ports.model_fields
        }
        return Ports(**{name: one.getsockname()[1] for name, one in sockets.items()})


def require_free(host: str, ports: Ports, *names: str) -> None:
    with ExitStack() as stack:
        for name in names:
            port = getattr(ports, name)
            try:
                stack.enter_context(socket.create_server((host, port)))
            except OSError as error:
                raise VlopsError(
                    f"Cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}. "
                    f"Stop the program that has it, or set another `ports.{name}` in {FILE}."
                ) from None


@contextmanager
def running(
    command: Sequence[str | Path],
    log: Path,
    is_ready: Callable[[], bool],
    variables: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a server, wait until it is ready, and stop it at the end."""
    prctl = ctypes.CDLL(None).prctl
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # Ctrl-C must reach this process alone, which then stops the server in good order.
            start_new_session=True,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise stopped(Path(command[0]).name, log)
            time.sleep(0.05)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def hide_from_ps(pid: int, secret: bytes) -> None:
    """Blank a secret in the arguments of a child that has read them, where the system lets us."""
    process = Path(f"/proc/{pid}")
    with suppress(OSError), (process / "mem").open("r+b", buffering=0) as memory:
        memory.seek(int((process / "stat").read_text().rpartition(")")[2].split()[ARGUMENTS_AT]))
        memory.write((process / "cmdline").read_bytes().replace(secret, b"*" * len(secret)))


def stopped(program: str, log: Path) -> VlopsError:
    ending = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
    return VlopsError(f"{program} has stopped. Its log, {log}, ends:\n{ending}")
