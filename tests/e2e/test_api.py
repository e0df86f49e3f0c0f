"""`nerp.fit` in a new process, without a Prefect server."""

import subprocess
import sys

from nerp.cli import NO_ANALYTICS
from support.fakes import CLASSES

CONCURRENCY_SCRIPT = """
import asyncio, sys
from concurrent.futures import ThreadPoolExecutor
import nerp

def fit_animals():
    return nerp.fit(train="animals", backbone=sys.argv[1])

async def run_notebook_cell():  # a notebook runs its cells in an event loop
    return fit_animals()

first = ThreadPoolExecutor().submit(fit_animals).result()
second = asyncio.run(run_notebook_cell())
assert first.predict("animals/test") == second.predict("animals/test")
print(*second.labels)
"""

PROCESS_STATE_SCRIPT = """
import gc, logging, os, signal, sys
import open_clip, sklearn, torch._dynamo  # these set their own variables and log levels when imported

def get_process_state():
    loggers = [logging.getLogger(name) for name in ("", "nerp", "open_clip")]
    return {
        **os.environ,
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
        "loggers": [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        "disabled log level": logging.root.manager.disable,
        "garbage collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0),
    }

logging.root.setLevel(logging.ERROR)
before = get_process_state()
import nerp, nerp.flows.evaluate, nerp.flows.fit, nerp.flows.graphs
nerp.fit(train="animals", backbone=sys.argv[1], corrector="nerp")
after = get_process_state()
print("changed:", sorted(name for name in before | after if before.get(name) != after.get(name)))
print("imported:", sorted({"nerp.cli", "prefect"} & sys.modules.keys()))
"""


def run_script(script, *arguments):
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process


def test_fit_works_in_thread_and_event_loop(animals, tiny_clip):
    process = run_script(CONCURRENCY_SCRIPT, tiny_clip)
    assert process.stdout.split() == list(CLASSES)
    assert process.stderr.count("Accuracy: ") == 2


def test_fit_preserves_process_state(animals, tiny_clip, monkeypatch):
    """Prefect's analytics start when it is imported, so they stay off only if it is not."""
    for name in (*NO_ANALYTICS, "ORT_DISABLE_TELEMETRY", "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CI", "true")  # keeps Prefect's analytics off, should this test fail
    assert run_script(PROCESS_STATE_SCRIPT, tiny_clip).stdout.splitlines() == ["changed: []", "imported: []"]
