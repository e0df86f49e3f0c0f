import random
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from nerp.utils.processes import find_free_port
from support import fakes
from support.fault_injection import FaultInjectedProcess, KillTrigger, is_progress
from support.system import NERP, is_running, query_rows, wait_until

KILL_COUNT = 20
LATEST_RUN_FILTER = "run_id = (SELECT arg_max(run_id, finished_at) FROM runs)"
COLUMNS_BY_TABLE = {
    "results": "corrector, evidence, base, novel, accuracy",
    "predictions": "scope, path, original_label, label",
    "priors": "scope, class_name, text, image",
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return fakes.create_directory_dataset(tmp_path_factory.mktemp("data") / "animals")


@pytest.fixture(scope="module")
def start_run(tiny_clip, dataset):
    options = {"backbone": tiny_clip, "tuner": "coop", "epochs": 3, "shots": 4, "seeds": [1], "precision": "fp32"}
    return lambda workspace, **faults: FaultInjectedProcess(dataset, options | {"workspace": workspace}, **faults)


@pytest.fixture(scope="module")
def reference_run(start_run, tmp_path_factory):
    """The steps and the results of an uninterrupted run."""
    workspace = tmp_path_factory.mktemp("reference")
    status, steps = start_run(workspace).wait()
    assert status == 0, steps[-1]
    return steps, read_results(workspace)


def read_results(workspace):
    return [
        query_rows(workspace, f"SELECT {columns} FROM {table} WHERE {LATEST_RUN_FILTER} ORDER BY ALL")
        for table, columns in COLUMNS_BY_TABLE.items()
    ]


def sample_kill_indices(steps):
    """Return random indices of `steps`: one for each kind of step, the last, and others up to `KILL_COUNT`."""
    rng = random.Random(0)
    indices_by_kind = defaultdict(list)
    for index, step in enumerate(steps):
        indices_by_kind[step].append(index)
    selected = {rng.choice(indices) for indices in indices_by_kind.values()} | {len(steps) - 1}
    remaining = [index for index in range(len(steps)) if index not in selected]
    return sorted([*selected, *rng.sample(remaining, max(0, KILL_COUNT - len(selected)))])


def test_killed_run_resumes_to_same_results(start_run, reference_run, tmp_path):
    reference_steps, expected = reference_run
    workspace = tmp_path / "work"
    kill_indices = sample_kill_indices(reference_steps)
    required_kinds = {
        "images encoded",
        "training steps",
        "save cache/features",
        "save cache/stages",
        "save records/runs",
    }
    assert required_kinds <= {reference_steps[index] for index in kill_indices}
    completed_steps = []
    for index in kill_indices:
        trigger = KillTrigger(reference_steps[: index + 1], completed_steps)
        status, steps = start_run(workspace, should_kill=trigger).wait()
        assert status == -signal.SIGKILL, (index, reference_steps[index], steps)
        completed_steps += steps
        if "save nerp.duckdb" in completed_steps:
            assert query_rows(workspace, "SELECT count(*) > 0 FROM graph_edges") == [(True,)]
    assert list(workspace.rglob(".*.draft"))

    status, steps = start_run(workspace).wait()
    assert (status, read_results(workspace)) == (0, expected)
    saves = list(filter(is_progress, completed_steps + steps))
    assert saves == list(filter(is_progress, reference_steps))  # nothing was saved twice
    assert not list(workspace.rglob(".*.draft"))


def test_full_disk_is_reported_and_recoverable(start_run, reference_run, tmp_path):
    """A limit on the file size makes real writes fail: small artifacts first, and the database last."""
    _, expected = reference_run
    for max_file_size in (10, 1_000, 5_000, 100_000):
        status, steps = start_run(tmp_path, max_file_size=max_file_size).wait()
        assert status == 1
        assert "File too large" in steps[-1]
        assert str(tmp_path) in steps[-1]
        assert not list(tmp_path.rglob(".*.draft"))
    status, _ = start_run(tmp_path).wait()
    assert (status, read_results(tmp_path)) == (0, expected)


def test_concurrent_runs_are_recorded_while_database_is_open(start_run, run, dataset, workspace):
    run(dataset)
    script = "import duckdb, sys; database = duckdb.connect(sys.argv[1], read_only=True); print(flush=True); input()"
    command = [sys.executable, "-c", script, workspace.database]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        processes = [start_run(workspace.root), start_run(workspace.root)]
        assert [process.wait()[0] for process in processes] == [0, 0]
        reader.communicate(b"\n")
    assert reader.returncode == 0
    assert query_rows(workspace.root, "SELECT status, count(*) FROM runs GROUP BY ALL") == [("completed", 3)]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_serve_stopped_during_startup_leaves_no_server(signal_number):
    command = [NERP, "serve", "--port", str(find_free_port())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(psutil.Process(process.pid).children(recursive=True)) > 1)  # a server and its watchdog
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert Path("nerp-work/logs/prefect-server.log").exists()
    wait_until(lambda: not any(is_running(child.pid) for child in children), 30)
