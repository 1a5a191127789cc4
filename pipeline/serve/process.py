"""Start SGLang as a process, wait for it, and stop it.

A process id alone does not identify a server: the id may have been reused, or the file that holds it may have been
written on another machine. So the server inherits its own pid file as an open file, and `stop` signals only a process
that holds that very file open.
"""

import glob
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn

from pipeline.core.errors import NoServerError, PipelineError, UsageError

if TYPE_CHECKING:
    from pipeline.serve.launch import Launch

STOP_SECONDS = 30  # how long a server may take to finish its requests before it is killed
KILL_SECONDS = 300  # how long a killed server may take to free its memory and its GPUs
POLL_SECONDS = 0.1
SHOWN_LOG_LINES = 20
# This script leaves a child that kills the whole process group when its stdin closes, and then becomes the server.
# The other end of stdin is ours, so the server dies with us even if we are killed.
_TIED_TO_STDIN = 'exec 3<&0; (cat <&3 >/dev/null; kill -KILL 0) >/dev/null 2>&1 & exec "$@"'


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def require_free_port(launch: "Launch") -> None:
    if _our_server(launch.port) or is_listening(launch.host, launch.port):
        raise UsageError(
            f"Port {launch.port} is in use. Stop the server that has it, or choose another --port. If `serve` started "
            f"that server from this folder, run: python -m pipeline.serve --stop --port {launch.port}"
        )


def become(launch: "Launch") -> NoReturn:
    """Replace this process with the server."""
    with _explaining_a_missing_python(launch):
        os.execvpe(launch.command[0], launch.command, launch.environment)


def start_detached(launch: "Launch") -> tuple[subprocess.Popen[bytes], Path]:
    """Start a server that outlives this process and its terminal. Return the server and the path of its log."""
    require_free_port(launch)
    log, record = Path(f"sglang-{launch.port}.log"), _pid_file(launch.port)
    with _private(log, "ab") as output, record.open("w") as pid_file, _explaining_a_missing_python(launch):
        server = subprocess.Popen(
            launch.command,
            env=launch.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[pid_file.fileno()],
            start_new_session=True,
        )
        pid_file.write(f"{server.pid}\n")
    return server, log


def running(launch: "Launch", log: Path) -> AbstractContextManager[subprocess.Popen[bytes]]:
    """Run a server for the length of a `with` block. Its output goes to `log`, with its keys masked."""
    return tied_to_us(launch.command, launch.environment, log, launch.secrets)


@contextmanager
def tied_to_us(
    command: Sequence[str], environment: Mapping[str, str], log: Path, secrets: Sequence[str] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program, and kill it with all its children when the block ends or when this process dies.

    The block ends only after the last child has died, so the next program finds the port and the GPUs free.
    """
    with _private(log, "wb") as output:
        server = subprocess.Popen(
            ["sh", "-c", _TIED_TO_STDIN, "sh", *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        copier = threading.Thread(target=_copy_masked, args=(server.stdout, output, secrets), daemon=True)
        copier.start()
        with server:
            try:
                yield server
            finally:
                _end_group(server.pid)
                copier.join(STOP_SECONDS)  # wait until the program's last lines are in the log


def wait_until_listening(server: subprocess.Popen[bytes], launch: "Launch", log: Path) -> None:
    """Wait until the server accepts connections. Raise an error if it exits or takes longer than --wait."""
    _wait_until(lambda: is_listening(launch.host, launch.port), server, launch, log)


def wait_until_healthy(server: subprocess.Popen[bytes], launch: "Launch", log: Path) -> None:
    """Like `wait_until_listening`, but also wait for the end of the server's warm-up."""
    import httpx2

    def is_healthy() -> bool:
        with suppress(httpx2.HTTPError):
            return httpx2.get(f"{launch.url}/health", timeout=STOP_SECONDS, trust_env=False).is_success
        return False

    _wait_until(lambda: is_listening(launch.host, launch.port) and is_healthy(), server, launch, log)


def last_lines(log: Path, secrets: Sequence[str] = ()) -> str:
    lines = log.read_bytes().splitlines(keepends=True)[-SHOWN_LOG_LINES:]
    return _masked(b"".join(lines), secrets).decode(errors="replace").rstrip()


def _wait_until(is_ready: Callable[[], bool], server: subprocess.Popen[bytes], launch: "Launch", log: Path) -> None:
    deadline = time.monotonic() + launch.wait
    while not is_ready():
        if server.poll() is not None:
            said = last_lines(log, launch.secrets)
            cure = " Name a Python that has SGLang with --sglang-python." if "No module named 'sglang'" in said else ""
            raise NoServerError(f"SGLang has exited.{cure} These are the last lines of {log}:\n{said}")
        if time.monotonic() > deadline:
            raise NoServerError(f"SGLang is still not ready after {launch.wait:g} s. Read {log}, or raise --wait.")
        time.sleep(POLL_SECONDS)


def stop(port: int) -> str:
    """Stop the server that `serve` started on this port from the current folder. Return a sentence for the user."""
    if not (pid := _our_server(port)):
        others = [path.stem.removeprefix("sglang-") for path in sorted(Path().glob("sglang-*.pid"))]
        ports = [other for other in others if other.isdecimal() and _our_server(int(other))]
        cure = f"Pass --port {' or '.join(ports)}." if ports else "Run this in the folder in which `serve` ran."
        raise UsageError(
            f"No server that `serve` started from this folder is running on port {port}, so nothing was stopped. {cure}"
        )
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)  # only to the main process, which finishes its requests and then ends its workers
    _wait_while(lambda: _our_server(port) is not None, STOP_SECONDS)
    _end_group(pid)  # for a server that is still busy, and for workers that outlived it
    _pid_file(port).unlink(missing_ok=True)
    return f"Stopped the server on port {port}."


def _pid_file(port: int) -> Path:
    return Path(f"sglang-{port}.pid")


def _our_server(port: int) -> int | None:
    """Return the id of the process that the port's pid file names, if that process holds the file open."""
    record = _pid_file(port)
    with suppress(OSError, ValueError):
        pid = int(record.read_text())
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):  # the process has just closed this descriptor
                if descriptor.samefile(record):
                    return pid
    return None


def _is_alive(group: int) -> bool:
    """Say whether any thread of the process group is left. Until the last one ends, the port and the GPUs are held."""
    for path in glob.glob("/proc/[0-9]*/task/*/stat"):  # noqa: PTH207 - Path.glob raises if a process ends meanwhile
        with suppress(OSError, ValueError):
            state, _, its_group, *_ = Path(path).read_bytes().rpartition(b")")[2].split()
            if int(its_group) == group and state != b"Z":
                return True
    return False


def _wait_while(condition: Callable[[], bool], seconds: float) -> bool:
    """Wait up to `seconds` for the condition to end, and say whether it did."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _end_group(leader: int) -> None:
    """Kill a process group, and wait until all its processes have died."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    if not _wait_while(lambda: _is_alive(leader), KILL_SECONDS):
        raise PipelineError(
            f"The process group {leader} was killed, but is still there after {KILL_SECONDS} s. It may be stuck in the "
            "GPU's driver. Check with nvidia-smi before you start another server."
        )


def _private(path: Path, mode: str) -> IO[bytes]:
    """Open a log that only its owner can read, because SGLang logs all its settings, its --api-key included."""
    path.touch(mode=0o600)
    return path.open(mode, buffering=0)


def _masked(text: bytes, secrets: Sequence[str]) -> bytes:
    for secret in secrets:
        text = text.replace(os.fsencode(secret), b"[secret]")
    return text


def _copy_masked(source: IO[bytes], target: IO[bytes], secrets: Sequence[str]) -> None:
    for line in source:
        with suppress(OSError):  # on a full disk the pipe must still be drained, or the server would block
            target.write(_masked(line, secrets))


@contextmanager
def _explaining_a_missing_python(launch: "Launch") -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise UsageError(
            f"Cannot run {launch.command[0]}: {error.strerror}. Name the Python that has SGLang with --sglang-python."
        ) from None
