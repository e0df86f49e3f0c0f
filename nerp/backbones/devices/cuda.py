"""Query CUDA devices through torch, and handle out-of-memory errors."""

import gc
import re
from collections.abc import Callable

import torch
from torch import Tensor

from nerp.errors import NerpError

MIN_BF16_CAPABILITY = (8, 0)


def list_visible_devices() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def list_available_devices() -> list[str]:
    return list_visible_devices() if torch.cuda.is_available() else []


def get_device_uuid(device: str) -> str:
    """Return an identifier of `device` that does not depend on CUDA_VISIBLE_DEVICES."""
    return str(torch.cuda.get_device_properties(device).uuid)


def has_bf16(device: str) -> bool:
    return torch.cuda.get_device_capability(device) >= MIN_BF16_CAPABILITY


def has_kernels(device: str) -> bool:
    """Return whether the installed build of torch can run on `device`."""
    capability = torch.cuda.get_device_capability(device)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # a ROCm build
        return True
    for code_type, major, minor in targets:
        # Binary code (`sm_`) runs on later GPUs of the same major version, and PTX (`compute_`) on all later GPUs.
        if (int(major), int(minor)) <= capability and (code_type == "compute" or int(major) == capability[0]):
            return True
    return False


def format_missing_kernels_error(device: str) -> str:
    name = torch.cuda.get_device_name(device)
    major, minor = torch.cuda.get_device_capability(device)
    return f"This torch has no kernels for {device} ({name}); install a build for compute capability {major}.{minor}."


def format_driver_error(device: str) -> str:
    return (
        f"{device} is visible, but torch cannot initialize it. This torch is built for CUDA {torch.version.cuda}; "
        "update the NVIDIA driver, install a torch build for the driver's CUDA version, or use --device cpu."
    )


def get_memory_sizes() -> list[int]:
    """Return the total memory of each visible GPU, in bytes."""
    return [torch.cuda.get_device_properties(device).total_memory for device in list_visible_devices()]


def release_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


class AdaptiveBatcher:
    """Applies `function` to a batch in chunks, and halves the chunk size whenever the GPU runs out of memory."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.max_batch_size: int | None = None

    def __call__(self, batch: Tensor) -> Tensor:
        chunk_size = len(batch) if self.max_batch_size is None else min(len(batch), self.max_batch_size)
        while chunk_size > 0:
            try:
                return torch.cat([self.function(chunk) for chunk in batch.split(chunk_size)])
            except torch.OutOfMemoryError:
                chunk_size //= 2
                self.max_batch_size = chunk_size
        raise NerpError("The GPU has too little free memory for even one image; free memory, or use --device cpu.")
