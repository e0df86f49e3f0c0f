import csv
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nerp.utils.processes import find_free_port
from support import fakes
from support.system import NERP, query_rows, run_nerp, wait_until


def test_run_prints_table_that_sql_can_query(tiny_clip, tmp_path):
    dataset = fakes.create_directory_dataset(tmp_path / "[red]dataset", ["=1+1", "[bold]x", "cat", "dog"])
    process = run_nerp(
        "run", dataset, "--backbone", tiny_clip, "--seeds", "1,2", "--tuner", "coop", "--epochs", "2", "--limit", "2"
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[3].startswith("[red]dataset  CoOp + NeRP (unlabelled pool)  ")
    assert process.stdout.startswith(run_nerp("table").stdout)
    assert all(
        part in process.stdout
        for part in ("Partial", "graph source embedding", str(tmp_path / "nerp-work/nerp.duckdb"))
    )
    assert all(
        line.startswith(("Graph", "Evaluated", "Tuning", "Encoding")) for line in process.stderr.splitlines() if line
    )

    query = "SELECT DISTINCT class_name, -1 AS n FROM priors ORDER BY 1 LIMIT 2"
    as_csv = list(csv.reader(run_nerp("sql", query, "--format", "csv").stdout.splitlines()))
    assert as_csv == [["class_name", "n"], ["'=1+1", "-1"], ["[bold]x", "-1"]]
    assert run_nerp("sql", query, "--format", "jsonl").stdout.startswith('{"class_name": "=1+1", "n": -1}\n')
    assert "[bold]x" in run_nerp("sql", query).stdout
    invalid_query = run_nerp("sql", "FROM nothing")
    assert (invalid_query.returncode, invalid_query.stderr.count("\n")) == (1, 1)


def test_run_without_reachable_server_reports_failed_dataset(tiny_clip, animals, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{find_free_port()}/api")
    process = run_nerp("run", "nowhere", animals, "--backbone", tiny_clip, "--seeds", "1")
    assert process.returncode == 1
    assert "animals  Zero-shot + NeRP" in process.stdout
    assert process.stderr.endswith("'nowhere' is neither a directory nor a standard dataset.\n")
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "eurosat", "--data-root", "nowhere"], "The data root nowhere is not a directory"),
        (["run", "eurosat", "--data-root", "animals"], "eurosat needs"),
        (["run", "euro_sat"], "did you mean 'eurosat'"),
        (["run", "hollow"], "no images in the class directory 'empty'"),
        (["run", "animals", "--seeds", "one"], "Bad setting, seeds"),
        (["encode", "nowhere", "--out", "x.parquet"], "nowhere does not exist"),
        (["encode", "animals", "--out", "animals/test/ant/test0.png"], "--out must be a .parquet file"),
        (["fit", "--out", "model"], "Give labelled images with --train, a class list with --classes"),
        (["fit", "--out", "model", "--train", "animals", "--pool", "nowhere"], "nowhere does not exist"),
        (["predict", "nowhere", "animals"], "nowhere does not exist"),
        (["predict", "animals", "animals", "--out", "animals/test/ant/test0.png"], "--out must be a .csv"),
        (["sql", "FROM results"], "There are no results"),
    ],
)
def test_invalid_input_fails_before_heavy_imports(animals, monkeypatch, arguments, message):
    (shutil.copytree(animals, Path("hollow")) / "train/empty").mkdir()
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    process = run_nerp(*arguments)
    (error_line,) = [line for line in process.stderr.splitlines() if not line.startswith("import time:")]
    assert (process.returncode, process.stdout) == (1, "")
    assert message in error_line
    assert "torch" not in process.stderr
    assert "prefect" not in process.stderr
    assert not Path("nerp-work").exists()


def test_encode_writes_paths_and_unit_embeddings(tiny_clip, animals):
    (animals / "test/ant/test1.png").write_text("no image")
    process = run_nerp(
        "encode", "animals/test/ant", "animals/test/bee/test0.png", "--out", "out/f.parquet", "--backbone", tiny_clip
    )
    assert "Skipped animals/test/ant/test1.png" in process.stderr
    table = pq.read_table("out/f.parquet").to_pydict()
    assert list(table) == ["path", "embedding"]
    assert table["path"] == [
        f"animals/test/{name}.png" for name in ("ant/test0", "ant/test2", "ant/test3", "bee/test0")
    ]
    np.testing.assert_allclose(np.linalg.norm(table["embedding"], axis=1), 1, atol=1e-5)


def test_out_does_not_overwrite_inputs(animals):
    image = animals / "test/ant/test0.png"
    pq.write_table(pa.table({"path": [str(image)]}), "list.parquet")
    pq.write_table(pa.table({"image": [{"bytes": image.read_bytes(), "path": "a.png"}]}), animals / "shard.parquet")
    for command in (["encode"], ["predict", "animals"]):
        for input_path, out in (("list.parquet", "list.parquet"), ("animals", "animals/shard.parquet")):
            before = Path(out).read_bytes()
            assert "--out would overwrite" in run_nerp(*command, input_path, "--out", out).stderr
            assert Path(out).read_bytes() == before


def test_graph_and_edge_print_changes(tiny_clip):
    for classes in ("ant\nbee\n", "ant\ncat\ndog\n"):
        Path("classes.txt").write_text(classes)
        process = run_nerp("graph", "classes.txt", "--name", "g", "--backbone", tiny_clip)
    assert "Added classes:\n  cat\n  dog\nRemoved classes:\n  bee\n" in process.stdout
    assert "Removed edges:\n  ant – bee\n" in process.stdout
    assert "Removed edges:\n  cat – dog\n" in run_nerp("edge", "ban", "g", "dog", "cat").stdout
    assert query_rows("nerp-work", "SELECT count(*) FROM graph_edges") == [(4,)]


def test_datasets_lists_whole_catalog(tmp_path):
    fakes.create_standard_dataset(tmp_path / "data", "dtd")
    output = run_nerp("datasets").stdout
    assert (output.count(" ready "), output.count(" missing ")) == (1, 14)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_exits_promptly_and_leaves_usable_workspace(tiny_clip, animals, signal_number):
    arguments = ["run", animals, "--backbone", tiny_clip, "--tuner", "coop", "--seeds", "1,2"]
    with subprocess.Popen([NERP, *arguments, "--epochs", "100000"], stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: list(Path("nerp-work/cache/training").glob("*.pt")))
            process.send_signal(signal_number)
            assert "Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode != 0
    assert run_nerp(*arguments, "--epochs", "2").returncode == 0
    statuses = [status for (status,) in query_rows("nerp-work", "SELECT status FROM runs ORDER BY started_at")]
    assert statuses == (["interrupted", "completed"] if signal_number == signal.SIGINT else ["completed"])


def test_run_recovers_from_truncated_workspace(tiny_clip, animals):
    arguments = ["run", animals, "--backbone", tiny_clip, "--seeds", "1"]
    first = run_nerp(*arguments)
    for path in Path("nerp-work").rglob("*"):
        if path.is_file() and not path.is_symlink():
            path.chmod(0o644)
            os.truncate(path, path.stat().st_size // 2)
    second = run_nerp(*arguments)
    assert second.returncode == 0, second.stderr
    assert second.stdout.splitlines()[:4] == first.stdout.splitlines()[:4]


def test_concurrent_runs_share_workspace(tiny_clip, animals):
    processes = [subprocess.Popen([NERP, "run", animals, "--backbone", tiny_clip, "--seeds", seed]) for seed in "12"]
    assert [process.wait(300) for process in processes] == [0, 0]
    assert query_rows("nerp-work", "SELECT count(*), sum((work->>'images encoded')::INT) FROM runs") == [(2, 60)]


def test_demo_runs_on_real_backbone():
    process = run_nerp("demo")
    assert process.returncode == 0, process.stderr
    ((base, novel),) = query_rows("nerp-work", "SELECT base, novel FROM results WHERE corrector = 'none'")
    assert min(base, novel) > 60  # chance is 20
    assert (
        query_rows("nerp-work", "SELECT novel FROM results WHERE (corrector, evidence) = ('nerp', 'pool')")[0][0]
        > novel
    )
