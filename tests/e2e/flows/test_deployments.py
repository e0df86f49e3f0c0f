"""A real Prefect server and worker on loopback, used as the README says."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from nerp.flows.execution import server as prefect_server
from nerp.utils import processes
from support import llm
from support.system import NERP, PROJECT, is_running, query_rows, run_nerp


@pytest.fixture
def api_url(monkeypatch):
    url = f"http://127.0.0.1:{processes.find_free_port()}/api"
    monkeypatch.setenv("PREFECT_API_URL", url)
    return url


@contextmanager
def start_serve_command(*command, **keywords):
    """Run `nerp serve`, or `command`, until the block ends. Yield the ids of its child processes."""
    with subprocess.Popen(command or [NERP, "serve"], stdout=subprocess.PIPE, text=True, **keywords) as process:
        try:
            assert any("prefect deployment run nerp/evaluate" in line for line in process.stdout)
            children = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True).stdout.split()
            yield [int(pid) for pid in children]
        finally:
            process.send_signal(signal.SIGINT)
            status = process.wait(90)
    assert status == 0
    assert not any(is_running(int(pid)) for pid in children)


def run_prefect(*arguments):
    command = [*prefect_server.PREFECT_COMMAND, *arguments]
    env = os.environ | {"COLUMNS": "200"}
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=PROJECT.anchor, env=env)


def run_deployment(name, *parameters, expect_success=True):
    flags = [part for parameter in parameters for part in ("-p", parameter)]
    process = run_prefect("deployment", "run", f"nerp/{name}", *flags, "--watch")
    logs = "".join(log.read_text()[-3000:] for log in Path().glob("*/logs/prefect-worker.log"))
    assert (process.returncode == 0) == expect_success, process.stdout + process.stderr + logs
    return process.stdout


def list_objects(api_url, kind):
    token = httpx.get(f"{api_url}/csrf-token", params={"client": "test"}).json()["token"]
    return httpx.post(
        f"{api_url}/{kind}/filter", headers={"Prefect-Csrf-Token": token, "Prefect-Csrf-Client": "test"}
    ).json()


def test_deployments_run_and_hit_cache(api_url, tiny_clip, animals, mock_llm_server):
    with start_serve_command() as child_pids:
        assert len(child_pids) == 2
        Path("classes.txt").write_text("ant\nbee\n")
        llm_settings = f"llm_url={mock_llm_server.url}", f"llm_model={llm.MODEL}"
        run_deployment("refresh-graphs", "name=g", "classes_file=classes.txt", *llm_settings)
        Path("classes.txt").write_text("ant\nbee\ncat\ndog\neel\nfox\n*yak*\n")
        run_deployment("refresh-graphs")
        run_log = run_deployment("evaluate", "datasets=animals", f"backbone={tiny_clip}", "seeds=1,2", "graph=g")
        run_deployment("evaluate", 'datasets=["animals"]', f"backbone={tiny_clip}", "seeds=[1,2]", "graph=g")
        failed_log = run_deployment("evaluate", "datasets=[red]nowhere", expect_success=False)
        run_deployment("evaluate", "datasets=nowhere", "workspace=new", expect_success=False)
        run_deployment("fit", "out=model", "train=animals", "classes=classes.txt", f"backbone={tiny_clip}")

        artifacts = "\n".join(artifact["data"] for artifact in list_objects(api_url, "artifacts") if artifact["key"])
        states = {
            task["state_name"]
            for task in list_objects(api_url, "task_runs")
            if task["name"].startswith("compute_priors")
        }
        schema = httpx.get(f"{api_url}/deployments/name/nerp/evaluate").json()["parameter_openapi_schema"]
        for stream in ("logs", "events"):
            with pytest.raises(InvalidStatus, match="403"):
                connect(f"{api_url.replace('http', 'ws')}/{stream}/out", origin="http://page.invalid", proxy=None)
        preflight_response = httpx.options(
            f"{api_url}/flows/", headers={"Origin": "http://page.invalid", "Access-Control-Request-Method": "POST"}
        )

    assert query_rows("nerp-work", "SELECT count(*), min(graph_source) FROM results") == [(32, "llm")]
    assert query_rows("nerp-work", "SELECT work = '{}' FROM runs WHERE protocol <> 'fit' ORDER BY started_at") == [
        (False,),
        (True,),
        (None,),
    ]
    assert "Evaluated animals, seed 2" in run_log
    assert "Zero-shot + NeRP (unlabelled pool)" in run_log[-3000:]
    assert run_log.count("\n") < 80
    assert "'[red]nowhere' is neither a" in failed_log
    assert "Traceback" not in failed_log
    assert query_rows("nerp-work", "SELECT status, dataset FROM runs JOIN failures USING (run_id)") == [
        ("failed", "[red]nowhere")
    ]
    assert query_rows("nerp-work", "SELECT version, class_count FROM graph_versions ORDER BY 1") == [(1, 2), (2, 7)]
    assert query_rows("new", "SELECT dataset FROM failures") == [("nowhere",)]
    assert "| animals | Zero-shot + NeRP (base labels) |" in artifacts
    assert r"- \*yak\*" in artifacts
    assert "6 base classes (36 labelled images) and 1 novel" in artifacts
    assert Path("model/model.json").is_file()
    assert states == {"Completed", "Cached"}
    assert schema["required"] == ["datasets"]
    assert all(parameter.get("description") for parameter in schema["properties"].values())
    assert "mmrl" in str(schema["properties"]["tuner"])
    assert "access-control-allow-origin" not in preflight_response.headers


def test_serve_reuses_running_server_and_keeps_schedule(api_url, tmp_path):
    def read_schedule():
        (schedule,) = httpx.get(f"{api_url}/deployments/name/nerp/refresh-graphs").json()["schedules"]
        return schedule

    with prefect_server.start_server(httpx.URL(api_url).port, tmp_path / "home", tmp_path / "server.log") as server:
        prefect_server.wait_for_server(server, api_url)
        with start_serve_command() as child_pids:
            assert (len(child_pids), read_schedule()["active"]) == (1, False)
            assert (
                run_prefect("deployment", "schedule", "resume", "nerp/refresh-graphs", read_schedule()["id"]).returncode
                == 0
            )
            assert "were running already" in run_nerp("serve").stdout
        with start_serve_command() as child_pids:
            assert (len(child_pids), read_schedule()["active"]) == (1, True)


def test_wheel_contains_only_nerp_and_runs(api_url, tiny_clip, animals, tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "nerp-work", "*.egg-info", "__pycache__")
    source = shutil.copytree(PROJECT, tmp_path / "source", symlinks=True, ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", "dist", source], check=True)
    (wheel,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        installed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (
        path.relative_to(source)
        for package in ("nerp", "flows", "tasks", "prompts")
        for path in (source / package).rglob("*")
    )
    assert installed == {f"nerp/{str(path).removeprefix('nerp/')}" for path in files if (source / path).is_file()}

    subprocess.run([*pip, "install", "--no-deps", "--target", "site", wheel], check=True)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    with start_serve_command(tmp_path / "site/bin/nerp", "serve", env=env):
        run_deployment("evaluate", "datasets=animals,nowhere", f"backbone={tiny_clip}", "seeds=1", expect_success=False)
    assert query_rows("nerp-work", "SELECT count(*) FROM results") == [(8,)]
    assert str(tmp_path / "site/nerp/flows") in query_rows("nerp-work", "SELECT traceback FROM failures")[0][0]

    demo = [tmp_path / "site/bin/nerp", "demo", "--backbone", tiny_clip, "--workspace", "demo"]
    for command in (demo, [demo[0], "report", "--workspace", "demo"]):
        subprocess.run(command, env=env, check=True)
    assert len(list(Path("demo/reports").glob("*.html"))) == 1
