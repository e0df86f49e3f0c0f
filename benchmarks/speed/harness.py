"""The configuration, results and timers that all benchmarks share."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from nerp.backbones.dataloader import CORE_COUNT


@dataclass(frozen=True)
class BenchmarkConfig:
    scratch_directory: Path
    full: bool = False
    data_root: Path | None = None
    images: Path | None = None
    count: int | None = None
    workspace: Path | None = None
    backbone: str = "ViT-B-16-quickgelu"
    pretrained: str = "openai"
    datasets: tuple[str, ...] | None = None
    device: str = "cpu"


@dataclass(frozen=True)
class Check:
    """A comparison of nerp's output with a reference."""

    description: str
    passed: bool

    def __str__(self):
        return f"{self.description}: {'passed' if self.passed else 'FAILED'}"


@dataclass(frozen=True)
class Result:
    workload: str
    baseline: str
    baseline_seconds: float
    seconds: float
    target_speedup: float
    """The minimum ratio of the baseline's time to nerp's; 0.25 allows nerp four times as long."""
    check: Check
    item_count: int | None = None
    """If set, throughput is shown too."""

    def __str__(self):
        speedup = self.baseline_seconds / self.seconds
        status = "met" if speedup >= self.target_speedup else "MISSED"
        return (
            f"{self.workload}\n"
            f"  baseline {self._format_duration(self.baseline_seconds)}  {self.baseline}\n"
            f"  nerp     {self._format_duration(self.seconds)}\n"
            f"  ratio    {speedup:9.2f} ×  target {self.target_speedup:g}×: {status}\n"
            f"  check    {self.check}"
        )

    def _format_duration(self, seconds):
        throughput = f" {self.item_count / seconds:8,.2f}/s" if self.item_count else ""
        return f"{seconds:9.3f} s{throughput}"


@dataclass(frozen=True)
class Timing:
    seconds: float
    output: object


def time_call(function):
    torch.set_num_threads(CORE_COUNT)  # nerp's encoder lowers it
    start = time.perf_counter()
    output = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return Timing(time.perf_counter() - start, output)


def time_interleaved(*functions, repeats=3):
    """Return the median time and last output of each of `functions`. Calls alternate, so that noise affects all."""
    rounds = [[time_call(function) for function in functions] for _ in range(repeats)]
    return [
        Timing(statistics.median(timing.seconds for timing in timings), timings[-1].output)
        for timings in zip(*rounds, strict=True)
    ]


def check_cosine(actual, expected, min_cosine, label="minimum cosine to fp32"):
    cosines = torch.cosine_similarity(torch.as_tensor(actual).double(), torch.as_tensor(expected).double(), dim=-1)
    return Check(f"{label} {cosines.min():.7f}, at least {min_cosine}", bool(cosines.min() >= min_cosine))
