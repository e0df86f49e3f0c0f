import json
from pathlib import Path

import huggingface_hub
import pytest

from nerp.config.options import GraphOptions
from nerp.errors import NerpError
from nerp.graph.llm.vllm_command import build_serve_command

H100_BYTES = 85e9  # the size that CUDA reports for an 80 GB GPU


@pytest.fixture
def build_command(monkeypatch):
    """Return a function that builds the command. Every Hub model is mocked with the heads of Qwen2.5-72B."""
    Path("hub.json").write_text('{"num_attention_heads": 64, "num_key_value_heads": 8}')
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda model, file: "hub.json")
    return lambda gpu_bytes=(), **overrides: build_serve_command(GraphOptions(**overrides), 8123, gpu_bytes)


def test_options_map_to_flags(build_command):
    flags = build_command([24e9] * 6, vllm_quantization="fp8", vllm_memory_share=0.8)
    assert flags[1:3] == ["serve", "Qwen/Qwen2.5-72B-Instruct"]
    expected = {"--host=127.0.0.1", "--tensor-parallel-size=4", "--gpu-memory-utilization=0.8", "--quantization=fp8"}
    assert expected <= set(flags)


def test_context_length_defaults_to_auto(build_command):
    assert [flag for flag in build_command() if "model-len" in flag] == ["--max-model-len=auto"]


@pytest.mark.parametrize(
    "flags",
    ["--host 0.0.0.0", "--hos=::", "--port 80", "--uds s", "--api-key ''", "--api_key=", "--grpc", "--config c"],
)
def test_reserved_flags_are_rejected(build_command, flags):
    with pytest.raises(NerpError, match="binds to loopback"):
        build_command(vllm_args=f"--enforce-eager {flags}")


def test_flag_with_reserved_prefix_is_accepted(build_command):
    assert build_command(vllm_args="--config-format=hf")[-1] == "--config-format=hf"


def test_unclosed_quote_is_rejected(build_command):
    with pytest.raises(NerpError, match=r"--vllm-args.*no closing quotation"):
        build_command(vllm_args="--dtype 'half")


@pytest.mark.parametrize("gpu_bytes", [[H100_BYTES], [H100_BYTES] * 2, [H100_BYTES] * 3, [42e9] * 4])
def test_default_model_is_rejected_with_insufficient_memory(build_command, gpu_bytes):
    with pytest.raises(NerpError, match="AWQ fits one"):
        build_command(gpu_bytes, vllm_args="--enforce-eager")


def test_default_model_is_accepted_with_sufficient_memory(build_command):
    assert "--tensor-parallel-size=4" in build_command([H100_BYTES] * 4)
    assert "--tensor-parallel-size=2" in build_command([150e9] * 2)
    for flags in ("--cpu-offload-gb 20", "-q fp8", "-tp 4"):
        assert build_command([H100_BYTES] * 2, vllm_args=flags)[-2:] == flags.split()


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"num_attention_heads": 64, "num_key_value_heads": 4}, 8),
        ({"num_attention_heads": 28, "num_key_value_heads": 4}, 4),
        ({"num_attention_heads": 40, "num_key_value_heads": 10}, 2),
        ({"num_attention_heads": 9, "num_key_value_heads": 3}, 1),
        ({"text_config": {"num_attention_heads": 12}}, 4),
    ],
)
def test_tensor_parallel_size_divides_head_count(build_command, config, size):
    Path("hub.json").write_text(json.dumps(config))
    assert f"--tensor-parallel-size={size}" in build_command([H100_BYTES] * 8, llm_model="some/model")


def test_local_model_config_is_read_only_if_required(build_command):
    Path("model").mkdir()
    with pytest.raises(NerpError, match=r"heads of model .*--vllm-tensor-parallel"):
        build_command([H100_BYTES] * 4, llm_model="model")
    assert "--tensor-parallel-size=1" in build_command([H100_BYTES], llm_model="model")
    assert "--tensor-parallel-size=3" in build_command([H100_BYTES] * 4, llm_model="model", vllm_tensor_parallel=3)
    Path("model/config.json").write_text('{"num_attention_heads": 14}')
    assert "--tensor-parallel-size=2" in build_command([H100_BYTES] * 4, llm_model="model")
