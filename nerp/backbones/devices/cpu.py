"""Count the CPU cores that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")  # a container's limit: "max PERIOD" or "QUOTA PERIOD"

_decoding_process_count = 1


def get_cpu_affinity() -> frozenset[int]:
    """Return the indices of the cores that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def set_decoding_process_count(process_count: int) -> None:
    """Declare that `process_count` processes, including this one, decode on the same cores."""
    global _decoding_process_count
    _decoding_process_count = process_count


def count_decoding_cores() -> int:
    """Return the core count for this process. OMP_NUM_THREADS is ignored, since Dask and torchrun set it to 1."""
    return max(1, count_available_cores() // _decoding_process_count)


def count_available_cores() -> int:
    """Return the number of cores that the CPU affinity and a container's quota allow."""
    core_count = len(get_cpu_affinity())
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA_PATH.read_text().split())
        core_count = min(core_count, math.ceil(quota / period))
    return core_count
