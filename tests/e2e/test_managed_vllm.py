"""The managed server's lifecycle, with a mock that replaces `vllm serve`."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from nerp.errors import NerpError
from support import fakes, llm
from support.system import NERP, is_running, wait_until


@pytest.fixture
def vllm_environment(tmp_path, monkeypatch):
    llm.install_as_vllm(tmp_path / "vllm")
    monkeypatch.setenv("NERP_VLLM_ENV", str(tmp_path / "vllm"))
    monkeypatch.setenv("NERP_LLM_MODEL", llm.MODEL)
    monkeypatch.setenv("NERP_VLLM_TENSOR_PARALLEL", "1")  # the mock model has no config.json
    return tmp_path / "vllm"


def test_server_starts_once_and_stops_before_encoding(run, animals, vllm_environment, on_decode):
    was_running = {}
    on_decode(lambda path: was_running.update({path: is_running(llm.read_start_log(vllm_environment)[0]["pid"])}))
    datasets = animals, fakes.create_directory_dataset(animals.with_name("more"), ["yak", "zebra"], train=1, test=1)
    assert run(*datasets).rows("DISTINCT graph_source", "results") == [("llm",)]
    assert set(map(str, animals.glob("test/*/*"))) <= was_running.keys()
    assert not any(was_running.values())
    assert run(*datasets).work == {}
    assert len(llm.read_start_log(vllm_environment)) == 1


@pytest.mark.parametrize(("model", "message"), [("too-large", "CUDA out of memory"), ("broken", "failed a request")])
def test_server_failure_raises_and_leaves_no_process(refresh, vllm_environment, model, message):
    with pytest.raises(NerpError, match=message):
        refresh(fakes.CLASSES, llm_model=model)
    assert not is_running(llm.read_start_log(vllm_environment)[0]["pid"])


def test_user_flags_follow_generated_flags(refresh, vllm_environment):
    refresh(fakes.CLASSES, vllm_args="""--max-model-len 2048 --hf-overrides '{"a": "$b c"}'""")
    assert llm.read_start_log(vllm_environment)[0]["flags"][-4:] == [
        "--max-model-len",
        "2048",
        "--hf-overrides",
        '{"a": "$b c"}',
    ]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_server_exits_with_parent_process(vllm_environment, signal_number):
    Path("classes.txt").write_text("ant\nbee\n")
    command = [NERP, "graph", "classes.txt", "--name", "g", "--llm-model", "slow"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: Path("nerp-work/logs/vllm.log").exists())
            wait_until(lambda: "POST" in Path("nerp-work/logs/vllm.log").read_text())
            process.send_signal(signal_number)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    wait_until(lambda: not is_running(llm.read_start_log(vllm_environment)[0]["pid"]), timeout=20)


def test_client_bypasses_proxy_without_changing_environment(refresh, vllm_environment, mock_llm_server, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, mock_llm_server.url.removesuffix("/v1"))
    assert refresh(fakes.CLASSES).graph.source == "llm"
    assert not mock_llm_server.received_keys
    assert "NO_PROXY" not in os.environ
