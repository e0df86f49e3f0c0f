"""Select devices and precisions. Devices are named as in torch: `cpu`, `cuda:0`.

torch is imported only if a GPU may be present, since the import takes longer than a command on cached features.
"""

import ctypes
import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal

from nerp.config.options import Precision
from nerp.errors import NerpError

logger = logging.getLogger(__name__)

CPU_INFO = Path("/proc/cpuinfo")
BF16_FLAGS = {"avx512_bf16", "amx_bf16"}


def resolve_devices(requested: str) -> list[str]:
    """Return the validated devices for `requested`, which is `auto` or a comma-separated list."""
    if requested == "cpu" or (requested == "auto" and not _has_gpu_driver()):
        return ["cpu"]
    from nerp.backbones.devices import cuda

    if requested == "auto":
        available_gpus = cuda.list_available_devices()
        requested = next(filter(cuda.has_kernels, available_gpus), "cpu")
        if available_gpus and requested == "cpu":
            logger.warning("Using the CPU. %s", cuda.format_missing_kernels_error(available_gpus[0]))
    names = requested.replace(" ", "").split(",")
    devices = list(dict.fromkeys("cuda:0" if name == "cuda" else name for name in names))
    valid_devices = ["cpu", *cuda.list_visible_devices()]
    for device in devices:
        if device not in valid_devices:
            raise NerpError(f"There is no device {device!r}; the available devices are {', '.join(valid_devices)}.")
    for device in devices:
        if device == "cpu":
            continue
        if not cuda.list_available_devices():
            raise NerpError(cuda.format_driver_error(device))
        if not cuda.has_kernels(device):
            raise NerpError(cuda.format_missing_kernels_error(device))
    return devices


def select_precision(requested: Precision | Literal["auto"], device: str) -> Precision:
    """Validate `requested` for `device`. Resolve `auto` to the fastest floating-point precision of `device`."""
    if requested == "int8" and device != "cpu":
        raise NerpError(f"--precision int8 needs --device cpu, got {device}.")
    if requested != "auto":
        return requested
    if device == "cpu":
        has_bf16 = CPU_INFO.exists() and not BF16_FLAGS.isdisjoint(CPU_INFO.read_text().split())
        return "bf16" if has_bf16 else "fp32"
    from nerp.backbones.devices import cuda

    return "bf16" if cuda.has_bf16(device) else "fp16"


def get_device_type(device: str) -> str:
    return device.partition(":")[0]


def get_gpu_uuid(device: str) -> str | None:
    if device == "cpu":
        return None
    from nerp.backbones.devices import cuda

    return cuda.get_device_uuid(device)


def _has_gpu_driver() -> bool:
    """Check for NVIDIA's driver library or AMD's device files."""
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return Path("/dev/kfd").exists() or Path("/dev/dxg").exists()
