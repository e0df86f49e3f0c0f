"""The `vllm serve` command for a model, the visible GPUs and the user's flags."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from nerp.backbones.loading import hub
from nerp.config.options import DEFAULT_LLM, GraphOptions
from nerp.errors import NerpError, format_error
from nerp.utils.processes import LOOPBACK

DEFAULT_LLM_BYTES = 151e9  # 72.7 billion bf16 weights, and the KV cache for the longest question, of 16k tokens
OVERHEAD_BYTES = 3e9  # on each GPU, for activations, CUDA graphs and NCCL

# Each can change the server's address or disable its API key: gRPC checks no key, and a config file sets any flag.
RESERVED_FLAGS = ("--host", "--port", "--uds", "--api-key", "--grpc", "--config")
TENSOR_PARALLEL_FLAGS = ("--tensor-parallel-size", "-tp")
# Each of these invalidates the memory estimate.
MEMORY_FLAGS = (
    *TENSOR_PARALLEL_FLAGS,
    "--pipeline-parallel-size",
    "-pp",
    "--quantization",
    "-q",
    "--gpu-memory-utilization",
    "--cpu-offload-gb",
    "--max-model-len",
)


def build_serve_command(options: GraphOptions, port: int, gpu_bytes: Sequence[int]) -> list[str]:
    """Return the command that serves `options.llm_model` on `port`. `gpu_bytes` is each GPU's memory."""
    try:
        user_flags = shlex.split(options.vllm_args)
    except ValueError as error:
        raise NerpError(f"Cannot parse --vllm-args as shell arguments: {str(error).lower()}.") from None
    reserved_flags = _find_flags(RESERVED_FLAGS, user_flags)
    if reserved_flags:
        raise NerpError(
            f"--vllm-args must not contain {reserved_flags[0]}: vLLM binds to loopback with a one-time key; "
            "start vLLM yourself and set --llm-url."
        )
    gpu_count = 1 if _find_flags(TENSOR_PARALLEL_FLAGS, user_flags) else len(gpu_bytes)
    tensor_parallel_size = options.vllm_tensor_parallel or _select_tensor_parallel_size(options.llm_model, gpu_count)
    if options.llm_model == DEFAULT_LLM and not options.vllm_quantization and not _find_flags(MEMORY_FLAGS, user_flags):
        _check_memory(options.vllm_memory_share, gpu_bytes[:tensor_parallel_size])
    return [
        str(options.vllm_env.resolve() / "bin" / "vllm"),
        "serve",
        options.llm_model,
        f"--host={LOOPBACK}",
        f"--port={port}",
        f"--tensor-parallel-size={tensor_parallel_size}",
        f"--gpu-memory-utilization={options.vllm_memory_share}",
        "--max-model-len=auto",  # the model's context length, reduced to fit in memory
        "--enable-prefix-caching",
        "--generation-config=vllm",  # ignore the model's sampling defaults, such as a repetition penalty
        *([f"--quantization={options.vllm_quantization}"] if options.vllm_quantization else []),
        *user_flags,  # the last occurrence of a repeated flag takes precedence
    ]


def _find_flags(flags: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Return the `flags` that occur in `arguments`. vLLM accepts underscores, and any prefix of a long flag."""
    names = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    long_names = tuple(name for name in names if name.startswith("--") and name != "--")
    return [flag for flag in flags if flag in names or flag.startswith(long_names)]


def _select_tensor_parallel_size(model: str, gpu_count: int) -> int:
    """Return the largest size up to `gpu_count` that divides the attention heads of `model`.

    It is a power of two, because it must also divide the model's other dimensions.
    """
    if gpu_count < 2:
        return 1
    from huggingface_hub import hf_hub_download  # slow to import, and every command loads this module

    hub.configure_client()
    try:
        config_path = Path(model, "config.json") if Path(model).exists() else hf_hub_download(model, "config.json")
        config = json.loads(Path(config_path).read_bytes())
        config = config.get("text_config", config)
        head_count = config["num_attention_heads"]
    except (OSError, ValueError, KeyError) as error:
        raise NerpError(
            f"Cannot read the number of attention heads of {model} ({format_error(error)}); "
            "check --llm-model, or set --vllm-tensor-parallel."
        ) from None
    kv_head_count = config.get("num_key_value_heads") or head_count  # either sharded or replicated
    sizes = (1 << power for power in range(gpu_count.bit_length()))
    return max(
        size for size in sizes if head_count % size == 0 and (kv_head_count % size == 0 or size % kv_head_count == 0)
    )


def _check_memory(memory_fraction: float, gpu_bytes: Sequence[int]) -> None:
    """Raise if the default model exceeds `memory_fraction` of `gpu_bytes`; vLLM fails only after the download."""
    usable_bytes = memory_fraction * sum(gpu_bytes)
    required_bytes = DEFAULT_LLM_BYTES + OVERHEAD_BYTES * len(gpu_bytes)
    if 0 < usable_bytes < required_bytes:
        raise NerpError(
            f"{DEFAULT_LLM} requires about {required_bytes / 1e9:.0f} GB of GPU memory, and vLLM may use "
            f"{usable_bytes / 1e9:.0f} GB here; --llm-model {DEFAULT_LLM}-AWQ fits one 80 GB GPU."
        )
