"""Importing the library and predicting with it leave the process-wide state of the caller unchanged."""

import subprocess
import sys

SNAPSHOT_SCRIPT = """
import os, sys, warnings
from concurrent.futures import ThreadPoolExecutor

import duckdb, open_clip, pyarrow.parquet, torch  # these install warning filters of their own
from PIL import Image

def take_snapshot():
    with ThreadPoolExecutor(1) as executor:
        default_thread_count = executor.submit(torch.get_num_threads).result()
    return {
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "pixel limit": Image.MAX_IMAGE_PIXELS,
        "block size": Image.core.get_block_size(),
        "thread counts": (torch.get_num_threads(), default_thread_count),
    }

def assert_unchanged(before):
    changed = [name for name, value in take_snapshot().items() if value != before[name]]
    assert not changed, changed

torch.set_num_threads(3)
before = take_snapshot()
import nerp.backbones.dataloader, nerp.backbones.onnx.engine, nerp.images.decode, nerp.models.forward
from nerp import Classifier
assert_unchanged(before)

torch.set_num_threads(5)
before = take_snapshot()
assert Classifier.load("model").predict(sys.argv[1])[0].label
assert_unchanged(before)
"""

# A stub replaces ONNX Runtime, so that a regression cannot send telemetry.
TELEMETRY_SCRIPT = """
import os, sys
sys.modules["torch"] = None  # the engine must not import it
from nerp.backbones.onnx.engine import import_onnx_runtime
assert "ORT_DISABLE_TELEMETRY" not in os.environ
assert import_onnx_runtime().VALUE_AT_IMPORT == "1"
assert "ORT_DISABLE_TELEMETRY" not in os.environ
"""
ONNX_RUNTIME_STUB = """
import os
VALUE_AT_IMPORT = os.environ.get("ORT_DISABLE_TELEMETRY")
def disable_telemetry_events(): pass
"""


def run_script(script, *arguments):
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_import_and_predict_preserve_process_state(fit, animals):
    fit(train=animals / "train")
    run_script(SNAPSHOT_SCRIPT, animals / "test/ant/test0.png")


def test_telemetry_variable_is_set_only_during_onnx_runtime_import(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    (tmp_path / "onnxruntime.py").write_text(ONNX_RUNTIME_STUB)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    run_script(TELEMETRY_SCRIPT)
