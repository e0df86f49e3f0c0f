"""Runs that share a GPU, which the CPU simulates."""

import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from nerp.backbones import model_pool
from nerp.backbones.devices import gpu_lock
from nerp.config.options import EncoderOptions
from nerp.errors import NerpError
from nerp.pipeline.context import RunContext
from support.system import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPU locks need Linux")

BACKBONE = SimpleNamespace(key="model")
LOCK_OWNER_SCRIPT = """
import sys
from nerp.backbones.devices.gpu_lock import GpuLock
with GpuLock(sys.argv[1], "", lambda: None).acquire(lambda: None):
    print("locked", flush=True)
    input()
"""


@pytest.fixture
def gpu(monkeypatch, caplog):
    """Simulate a GPU. `loaded` lists its current models, and `loaded_counts` their number after each load."""
    gpu = SimpleNamespace(uuid=f"fake-{uuid.uuid4()}", loaded=[], loaded_counts=[])

    class MockClip:
        def __init__(self, *_, text):
            gpu.loaded.append(id(self))
            gpu.loaded_counts.append(len(gpu.loaded))

        def __del__(self):
            gpu.loaded.remove(id(self))

    monkeypatch.setattr(model_pool, "get_gpu_uuid", lambda device: gpu.uuid)
    monkeypatch.setattr("nerp.backbones.devices.cuda.list_visible_devices", lambda: ["cpu"])
    monkeypatch.setattr("nerp.backbones.model.load_clip", MockClip)
    monkeypatch.setattr(gpu_lock, "POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(gpu_lock, "IDLE_TIMEOUT_SECONDS", 0.05)
    caplog.set_level("INFO", "nerp")
    return gpu


@pytest.fixture
def contexts(gpu):
    contexts = [RunContext(EncoderOptions(workspace=name)) for name in ("first", "second")]
    yield contexts
    for context in contexts:
        context.stop_event.set()
        context.close()


def use_model(context):
    with context.acquire_model(BACKBONE):
        pass


@pytest.mark.parametrize(
    "lock", [lambda context: context.acquire_model(BACKBONE), RunContext.lock_all_gpus], ids=["model", "vllm"]
)
def test_second_run_waits_until_gpu_memory_is_free(gpu, contexts, caplog, lock):
    first, second = contexts
    use_model(first)
    with ThreadPoolExecutor() as executor, lock(first):
        future = executor.submit(use_model, second)
        wait_until(lambda: "Waiting for cpu" in caplog.text, 10)
        time.sleep(0.2)
        assert not future.done()
    future.result()
    assert gpu.loaded_counts == [1, 1]


def test_model_stays_loaded_until_idle_timeout(gpu, contexts, monkeypatch):
    first, second = contexts
    with monkeypatch.context() as patch:
        patch.setattr(gpu_lock, "IDLE_TIMEOUT_SECONDS", 60)
        use_model(first)
        time.sleep(0.2)
    use_model(first)
    assert first.work_counts["models loaded"] == 1
    assert gpu.loaded_counts == [1]
    with second.lock_all_gpus():
        assert gpu.loaded == []


def test_wait_is_interruptible_and_killed_process_releases_lock(gpu, contexts):
    first, second = contexts
    command = [sys.executable, "-c", LOCK_OWNER_SCRIPT, gpu.uuid]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"locked\n"
        threading.Timer(0.2, first.stop_event.set).start()
        with pytest.raises(NerpError, match="interrupted"):
            use_model(first)
        owner.kill()
    use_model(second)
    assert gpu.loaded_counts == [1]
