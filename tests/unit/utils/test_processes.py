import socket

import pytest

from nerp.errors import NerpError
from nerp.utils.processes import LOOPBACK, find_free_port, run_service

# In the format of vLLM's logs.
WORKER_FAILED = """\
(Worker pid=3) ERROR 01-04 13:07:57 [multiproc_executor.py:953]     raise RuntimeError(
\x1b[0;36m(Worker pid=3)\x1b[0m ERROR 01-04 13:07:57 [multiproc_executor.py:953] RuntimeError: Cannot find any weights
(EngineCore pid=2) WARNING 01-04 13:08:00 [utils.py:255] OSError: harmless
(EngineCore pid=2) ERROR 01-04 13:08:01 [core.py:1510] Exception: WorkerProc failed. See stack trace for root cause.
Traceback (most recent call last):
    raise RuntimeError(
RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {'EngineCore': 1}
"""
INVALID_SETTING = """\
ImportError: an earlier one that it survived
(APIServer pid=1) pydantic_core.ValidationError: 1 validation error for ModelConfig
(APIServer pid=1)   Value error, max_model_len is too great
(APIServer pid=1) INFO 01-04 13:08:02 [launcher.py:9] Shutting down
"""


def test_free_ports_are_unique_and_bindable():
    ports = [find_free_port() for _ in range(500)]  # without reservation, some would collide
    assert len(set(ports)) == len(ports)
    socket.create_server((LOOPBACK, ports[0])).close()


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (WORKER_FAILED, "RuntimeError: Cannot find any weights"),
        (
            INVALID_SETTING,
            "pydantic_core.ValidationError: 1 validation error for ModelConfig Value error, max_model_len is too great",
        ),
        ("usage: vllm\nvllm: error: unrecognized arguments: -x\nBye\n", "vllm: error: unrecognized arguments: -x"),
        ("Starting\nPort 4200 is already in use.\n", "Port 4200 is already in use."),
    ],
    ids=["worker", "setting", "flag", "no exception"],
)
def test_exited_service_reports_last_logged_error(tmp_path, log, expected):
    command = ["sh", "-c", 'printf %s "$0"; exit 3', log]
    with run_service("It", command, tmp_path / "log", {}) as service, pytest.raises(NerpError) as error:
        service.wait_until(lambda: False, 30)
    assert str(error.value) == f"It stopped with status 3 ({expected}); see {tmp_path / 'log'}."
