"""Flows that report to a real Prefect server."""

import json
import os
from base64 import b64encode
from pathlib import Path
from pickle import dumps

import prefect.main  # noqa: F401 - its first import replaces the root log handlers, including that of caplog
import pytest
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings

from nerp.errors import NerpError
from nerp.flows.execution.server import is_reachable
from support.system import run_nerp

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_api")]

CACHED_STAGES = ("compute_priors", "fit_intercept", "fit_corrector", "predict")
RESULT_COLUMNS = "corrector, evidence, base, novel, accuracy"


@pytest.fixture
def run_directly(run):
    def run_without_server(*datasets, **overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("PREFECT_API_URL")
            return run(*datasets, **overrides)

    return run_without_server


def get_stage_states(caplog):
    """Return the final states that Prefect logged for the cached stages."""
    records = [record for record in caplog.records if getattr(record, "task_name", "") in CACHED_STAGES]
    messages = [record.message for record in records if record.message.startswith("Finished in state")]
    return {"Cached" if "Cached" in message else "Completed" for message in messages}


def list_flow_runs():
    with get_client(sync_client=True) as client:
        return [(flow_run.name, flow_run.state_name) for flow_run in client.read_flow_runs()]


def test_server_run_reads_cache_of_direct_run(run, run_directly, animals, caplog):
    direct = run_directly(animals)
    assert direct.work["array stages"] > 0
    assert get_stage_states(caplog) == set()
    reported = run(animals)
    assert get_stage_states(caplog) == {"Cached"}
    assert reported.work == {}
    assert reported.rows(RESULT_COLUMNS, "results") == direct.rows(RESULT_COLUMNS, "results")


def test_direct_run_reads_cache_of_server_run(run, run_directly, animals, caplog):
    reported = run(animals, seeds=[1, 2])
    assert "Completed" in get_stage_states(caplog)
    direct = run_directly(animals, seeds=[1, 2])
    assert direct.work == {}
    assert direct.rows(RESULT_COLUMNS, "results") == reported.rows(RESULT_COLUMNS, "results")


def test_server_run_recomputes_result_of_other_serializer(run, animals, workspace):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(Path("unpickled").absolute()),)

    first = run(animals)
    record = {"metadata": {"serializer": {"type": "pickle"}}, "result": b64encode(dumps(CreatesDirectory())).decode()}
    for path in workspace.stages.iterdir():
        path.write_text(json.dumps(record))
    assert run(animals).work["array stages"] == first.work["array stages"]
    assert not Path("unpickled").exists()


def test_commands_report_to_server(tiny_clip, animals):
    Path("classes.txt").write_text("ant\nbee\n")
    commands = {
        "evaluate": ["run", animals, "--seeds", "1,2"],
        "fit": ["fit", "--train", animals, "--out", "model"],
        "refresh-graphs": ["graph", "classes.txt", "--name", "g"],
    }
    for name, arguments in commands.items():
        previous_count = list_flow_runs().count((name, "Completed"))
        process = run_nerp(*arguments, "--backbone", tiny_clip)
        assert process.returncode == 0, process.stderr
        assert list_flow_runs().count((name, "Completed")) == previous_count + 1
    process = run_nerp("run", animals, "--seeds", "one")
    assert (process.returncode, process.stderr.count("\n")) == (1, 1), process.stderr


def test_wrong_password_is_explained(prefect_api):
    assert is_reachable(prefect_api)
    with (
        temporary_settings({PREFECT_API_AUTH_STRING: "nerp:wrong"}),
        pytest.raises(NerpError, match="set its password in PREFECT_API_AUTH_STRING"),
    ):
        is_reachable(prefect_api)
