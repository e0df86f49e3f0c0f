"""Run one stage of `python -m benchmarks.gpu`. The exit status is 1 if any of its checks fails."""

import argparse
import sys
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.speed.harness import BenchmarkConfig, Result

STAGES = {
    "flows": "benchmarks.gpu.flows:check_flows",
    "encoding": "benchmarks.speed.gpu:encode_synthetic_jpegs",
    "training": "benchmarks.gpu.training:benchmark_seeds",
    "cuda-graphs": "benchmarks.gpu.training:check_cuda_graphs",
    "jpeg-decoding": "benchmarks.gpu.jpeg_decoding:compare_decoders",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("backbone")
    parser.add_argument("scratch_directory", type=Path)
    parser.add_argument("--smoke", action="store_true")
    arguments = parser.parse_args()
    arguments.scratch_directory.mkdir()
    device_options = {"device": "cpu", "count": 16} if arguments.smoke else {"device": "cuda"}
    config = BenchmarkConfig(arguments.scratch_directory, backbone=arguments.backbone, pretrained="", **device_options)
    checks = []
    for result in resolve_name(STAGES[arguments.stage])(config):
        print(result)
        if not isinstance(result, str):
            checks.append(result.check if isinstance(result, Result) else result)
    sys.exit(not all(check.passed for check in checks))


if __name__ == "__main__":
    main()
