"""The `nerp` command. Only it configures the process: environment variables, signal handlers and logging."""

import io
import logging
import os
import signal
import sys

from nerp.errors import NerpError, check_system, describe_invalid_utf8, format_error
from nerp.utils.processes import bypass_proxies

NO_ANALYTICS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}


def main() -> None:
    try:
        check_system()
        _check_arguments()
        _configure_process()
        from nerp.cli.commands import app

        app(prog_name="nerp")
    except (NerpError, OSError, UnicodeEncodeError) as error:
        sys.exit(format_error(error))


def _check_arguments() -> None:
    """Reject arguments that are not UTF-8, since the records store them as JSON. Only images may have any name."""
    arguments = [] if sys.argv[1:2] in (["predict"], ["encode"]) else sys.argv[1:]
    settings = [value for name, value in os.environ.items() if name.startswith("NERP_")]
    if message := describe_invalid_utf8("\n".join([*arguments, *settings])):
        raise NerpError(message)


def _configure_process() -> None:
    os.environ.update(NO_ANALYTICS)
    bypass_proxies()
    if sys.argv[1:2] != ["serve"]:  # the log files of the server and the worker need Prefect's messages
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"  # nerp reports errors itself
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(signal_number, _raise_system_exit)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover every class name
    from nerp.cli.output import ProgressSafeHandler

    logger = logging.getLogger("nerp")
    logger.addHandler(ProgressSafeHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _raise_system_exit(signal_number: int, frame: object) -> None:
    """Exit through an exception, so that temporary files are removed. `timeout` sends its signal twice."""
    if not isinstance(sys.exception(), SystemExit):
        sys.exit(128 + signal_number)
