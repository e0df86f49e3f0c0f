"""Runs while another process has the database open."""

import subprocess
import sys
from contextlib import contextmanager

from support.system import query_rows

SESSION_SCRIPT = """
import sys

import duckdb

connection = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "read")
print("open", flush=True)
print(connection.execute(input()).fetchall())
"""


@contextmanager
def open_session(workspace, mode):
    """Open the database of `workspace` in a subprocess. Yield a function that runs one query there and ends it."""
    command = [sys.executable, "-c", SESSION_SCRIPT, str(workspace.database), mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "open\n"
        yield lambda sql: process.communicate(sql + "\n")[0].strip()


def test_open_session_survives_snapshot_refresh(run, animals, workspace):
    run(animals)
    with open_session(workspace, "read") as execute_sql:
        run(animals)
        assert execute_sql("SELECT count(*), (SELECT count(*) FROM predictions) FROM runs") == "[(1, 48)]"
    assert query_rows(workspace.root, "SELECT count(*) FROM runs") == [(2,)]
    assert len(list(workspace.snapshots.iterdir())) == 1
    assert workspace.database.stat().st_mode & 0o222 == 0


def test_snapshot_with_user_table_is_retained(run, animals, workspace, caplog):
    run(animals)
    snapshot_path = workspace.database.resolve()
    snapshot_path.chmod(0o644)
    with open_session(workspace, "write") as execute_sql:
        run(animals)
        execute_sql("CREATE TABLE user_table AS SELECT 'user data' AS text")
    run(animals)
    assert query_rows(snapshot_path.parent, "FROM user_table") == [("user data",)]
    assert str(snapshot_path) in caplog.text
