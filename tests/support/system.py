"""Run nerp as a subprocess, and monitor the processes that it starts."""

import subprocess
import sys
import time
from pathlib import Path

import duckdb

NERP = str(Path(sys.executable).with_name("nerp"))
PROJECT = Path(__file__).resolve().parents[2]


def run_nerp(*arguments, **keywords):
    return subprocess.run([NERP, *map(str, arguments)], capture_output=True, text=True, timeout=600, **keywords)


def query_rows(workspace, sql, *parameters):
    """Run `sql` on the database of `workspace`, through plain DuckDB."""
    with duckdb.connect(Path(workspace, "nerp.duckdb").resolve(), read_only=True) as database:
        return database.execute(sql, parameters).fetchall()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
