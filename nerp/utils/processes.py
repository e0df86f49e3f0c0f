"""Servers that nerp starts: bound to loopback, logged to a file, and terminated when nerp exits."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nerp.errors import NerpError

LOOPBACK = "127.0.0.1"
STOP_TIMEOUT_SECONDS = 30
# Terminates the process group when our end of the pipe closes, which happens even if nerp is killed.
WATCHDOG = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -TERM 0) & exec "$@" 3<&-'
# The prefix of vLLM lines, as in "(EngineCore pid=7) ERROR 01-04 12:00:00 [core.py:99] ". Warnings keep theirs.
LOG_PREFIX = re.compile(r"^(?:\(\w+ pid=\d+\) )?(?:ERROR [\d:. -]+\[\S+\] )?(?:\[rank\d+\]: )?", re.MULTILINE)
ANSI_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# An exception or an argparse error, with the indented lines that continue it.
ERROR_MESSAGE = re.compile(r"^(?:[\w.]*(?:Error|Exception)|[\w. ]+: error): .*(?:\n +\S.*)*", re.MULTILINE)


@dataclass(frozen=True)
class Service:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            error = extract_last_error(self.log.read_text(errors="replace"))
            raise NerpError(f"{self.name} stopped with status {self.process.returncode} ({error}); see {self.log}.")

    def wait_until(self, is_ready: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not is_ready():
            self.check_alive()
            if time.monotonic() > deadline:
                raise NerpError(f"{self.name} was not ready after {timeout:.0f} seconds; see {self.log}.")
            time.sleep(0.1)


def extract_last_error(log: str) -> str:
    """Return the last error in `log` that does not merely refer to an earlier one, or else the last line."""
    text = LOG_PREFIX.sub("", ANSI_COLOUR.sub("", log)).strip()
    errors = [error for error in ERROR_MESSAGE.findall(text) if "root cause" not in error]
    return " ".join((errors[-1] if errors else text.rpartition("\n")[2]).split())[:500]


@contextmanager
def run_service(
    name: str, command: Sequence[str], log: Path, env: Mapping[str, str], cwd: Path | None = None
) -> Iterator[Service]:
    """Run `command` for the duration of the block, with its output in `log`, then terminate its process group."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with (
        log.open("wb") as output,
        subprocess.Popen(
            ["sh", "-c", WATCHDOG, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            cwd=cwd,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Service(name, process, log)
        finally:
            try:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGTERM)
                    process.wait(STOP_TIMEOUT_SECONDS)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


def has_exited(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def find_free_port() -> int:
    """Return a free loopback port for a server that takes seconds to bind it.

    Closing a connection leaves the port in TIME_WAIT, so the kernel does not assign it to another socket meanwhile.
    """
    with socket.create_server((LOOPBACK, 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def is_healthy(url: str) -> bool:
    """Check whether the local health endpoint `url` responds with a 2xx status."""
    import httpx  # every command loads this module, and few start a server

    try:
        return httpx.get(url, timeout=5, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def bypass_proxies() -> None:
    """Keep HTTP clients from sending loopback traffic to a proxy."""
    for name in ("NO_PROXY", "no_proxy"):
        exempt = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        if exempt != "*" and LOOPBACK not in exempt:
            os.environ[name] = f"{exempt},{LOOPBACK}".lstrip(",")
