"""Flows on a real cluster of two worker processes, on the loopback interface."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

from nerp.backbones.devices import cpu
from nerp.errors import NerpError
from nerp.evaluation.summary import RunFailedError
from nerp.flows.execution import dask_runner
from nerp.utils.processes import LOOPBACK, find_free_port
from support import fakes
from support.system import run_nerp, wait_until

TUNING_OPTIONS = {"tuner": "coop", "seeds": [1, 2], "tau": -5.0, "delta": 5.0}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host=LOOPBACK,
        local_directory=str(tmp_path_factory.mktemp("dask")),
        dashboard_address=f"{LOOPBACK}:0",  # this port also serves /health
        scheduler_kwargs={"dashboard": False},
    ) as local_cluster:
        yield local_cluster


def get_results(result):
    return result.rows("dataset, seed, corrector, evidence, base, novel, accuracy", "results"), result.predictions


def test_cluster_matches_local_run_and_loads_model_once_per_worker(run, animals, cluster):
    local = run(animals, workspace="local", epochs=2, **TUNING_OPTIONS)
    distributed = run(animals, scheduler=cluster.scheduler_address, epochs=2, **TUNING_OPTIONS)
    assert get_results(distributed) == get_results(local)
    assert distributed.rows("device", "runs") == [("Dask (2 × cpu)",)]
    assert distributed.work["shards encoded"] > 1
    with Client(cluster, set_as_default=False) as client:
        assert list(client.run(cpu.count_decoding_cores).values()) == [max(1, cpu.count_decoding_cores() // 2)] * 2
    assert distributed.work["models loaded"] <= 2 + 1  # this process encodes the graph's class names
    assert distributed.work["training steps"] == local.work["training steps"]
    assert run(animals, epochs=2, **TUNING_OPTIONS).work == {}


def test_killed_workers_do_not_change_results(run, animals, cluster, tmp_path):
    def install_kill_hook():
        from nerp.pipeline.context import RunContext

        count_work = RunContext.count_work

        def count_and_kill(self, kind):
            count_work(self, kind)
            if kind in ("images encoded", "training steps") and self.work_counts[kind] == 3:
                with suppress(FileExistsError):  # one worker is killed for each kind
                    (tmp_path / f"killed at {kind}").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)

        RunContext.count_work = count_and_kill

    with Client(cluster, set_as_default=False) as client:
        client.run(install_kill_hook)
    distributed = run(animals, scheduler=cluster.scheduler_address, epochs=4, **TUNING_OPTIONS)
    assert len(list(tmp_path.glob("killed at *"))) == 2
    assert get_results(distributed) == get_results(run(animals, workspace="local", epochs=4, **TUNING_OPTIONS))


def test_failure_on_worker_is_recorded(run, animals, tmp_path, cluster):
    corrupt = fakes.create_directory_dataset(tmp_path / "corrupt", ["yak", "zebra"])
    for path in corrupt.glob("test/*/*"):
        path.write_text("no image")
    with pytest.raises(RunFailedError, match="read") as error:
        run(animals, corrupt, scheduler=cluster.scheduler_address)
    assert {row["dataset"] for row in error.value.report.rows} == {"animals"}


def test_encode_with_relative_paths_matches_local(tiny_clip, animals, cluster):
    (animals / "test/ant/test1.png").write_text("no image")
    arguments = ["encode", "animals", "--backbone", tiny_clip, "--precision", "fp32"]
    process = run_nerp(*arguments, "--out", "distributed.parquet", "--scheduler", cluster.scheduler_address)
    assert (process.returncode, "Traceback" in process.stderr) == (0, False), process.stderr
    assert "Skipped animals/test/ant/test1.png" in process.stderr
    assert len(list(Path("nerp-work/cache/features").glob("*/*.parquet"))) == 4
    run_nerp(*arguments, "--out", "local.parquet", "--workspace", "local")
    distributed = pq.read_table("distributed.parquet").to_pydict()
    local = pq.read_table("local.parquet").to_pydict()
    assert distributed["path"] == local["path"]
    np.testing.assert_allclose(distributed["embedding"], local["embedding"], atol=1e-5)


def test_unusable_cluster_is_rejected(run, animals, cluster, monkeypatch):
    with pytest.raises(NerpError, match=r"The worker tcp://\S+ reports: .*'cuda:99'"):
        run(animals, scheduler=cluster.scheduler_address, device="cuda:99")
    monkeypatch.setattr(dask_runner, "CONNECT_TIMEOUT_SECONDS", 1)
    with pytest.raises(NerpError, match="No Dask scheduler responds"):
        run(animals, scheduler=f"tcp://{LOOPBACK}:{find_free_port()}")
    monkeypatch.delitem(sys.modules, dask_runner.__name__)
    monkeypatch.setitem(sys.modules, "prefect_dask.client", None)
    with pytest.raises(NerpError, match="needs prefect-dask"):
        run(animals, scheduler=cluster.scheduler_address)


def test_workers_report_to_prefect_server(run, animals, cluster, prefect_api):
    """This test is last, since the server stays configured for the rest of the module."""
    from prefect.client.orchestration import get_client

    run(animals, scheduler=cluster.scheduler_address)
    with get_client(sync_client=True) as client:
        wait_until(lambda: "animals, seed 1" in {task_run.name for task_run in client.read_task_runs()}, 60)
    assert run(animals).work == {}
