"""What applies to every command: signal handling, and the checks at startup."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nerp import cli
from nerp.errors import format_error
from support.system import run_nerp

SLEEPING_COMMAND_SCRIPT = """
import sys, tempfile, time
from pathlib import Path
from nerp.cli import commands, main
from nerp.utils.files import write_atomically

temporary_directory = tempfile.TemporaryDirectory(dir=".")

@commands.app.command()
def write_and_sleep():
    with write_atomically(Path("out.csv")) as temporary_path:
        temporary_path.touch()
        print("writing", flush=True)
        for _ in range(1200):  # Python handles a signal that comes just before a sleep only after it
            time.sleep(0.1)

main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_terminated_command_removes_temporary_files(signal_number):
    previous_handler = signal.signal(signal_number, signal.SIG_DFL)  # the tests may run under nohup
    with subprocess.Popen(
        [sys.executable, "-c", SLEEPING_COMMAND_SCRIPT, "write-and-sleep"], stdout=subprocess.PIPE
    ) as process:
        signal.signal(signal_number, previous_handler)
        process.stdout.readline()
        assert len(list(Path().iterdir())) == 2
        process.send_signal(signal_number)
    assert (process.returncode, list(Path().iterdir())) == (128 + signal_number, [])


def test_unsupported_platform_is_rejected(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="nerp runs on Linux and macOS, not on win32"):
        cli.main()


def test_non_utf8_path_is_rejected_without_traceback():
    name = os.fsdecode(b"my caf\xe9")
    message = "The path with caf\\xe9 is not valid UTF-8; rename it."
    process = run_nerp("run", name)
    assert (process.returncode, process.stderr, list(Path().iterdir())) == (1, message + "\n", [])
    with pytest.raises(UnicodeEncodeError) as error:
        f'{{"key": "secret", "out": "{name}"}}'.encode()
    assert format_error(error.value) == message
