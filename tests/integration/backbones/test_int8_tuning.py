import pytest
import torch
from safetensors.torch import load_file


@pytest.mark.slow
def test_int8_run_trains_tuner_in_floating_point(run, animals, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    int8_run = run(animals, precision="int8", tuner="mmrl", epochs=1)
    float_run = run(animals, precision="auto", tuner="mmrl", epochs=1)
    int8_weights = load_file(int8_run.rows("file", "models")[0][0])
    float_weights = load_file(float_run.rows("file", "models")[0][0])
    torch.testing.assert_close(int8_weights, float_weights, rtol=0, atol=0)
    assert int8_run.work["images encoded"] == float_run.work["images encoded"] > 0
    assert len(list(tmp_path.glob("cache/nerp/towers/*/tower.onnx"))) == 2  # the tuned and the frozen tower
