"""Print the speed of each stage and of its baseline. Models are loaded and warmed up before timing."""

import argparse
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

import torch

from benchmarks.speed.harness import BenchmarkConfig

# Each benchmark takes a `BenchmarkConfig` and yields `Result`s. It is imported only when it runs.
BENCHMARKS = {
    "encode": "encoding:compare_with_open_clip",
    "engines": "encoding:compare_with_engines",
    "int8-accuracy": "int8_accuracy:measure_int8_accuracy",
    "gpu": "gpu:benchmark_jpeg_encoding",
    "prototypes": "text:benchmark_class_features",
    "coop": "training:benchmark_coop",
    "steps": "training:benchmark_steps",
    "cocoop": "text:benchmark_cocoop_logits",
    "flip": "correction:benchmark_flip",
    "calibration": "correction:benchmark_calibration",
    "repeat": "commands:benchmark_cached_run",
}
FULL_ONLY_BENCHMARKS = {"int8-accuracy"}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=f"any of {', '.join(BENCHMARKS)}")
    parser.add_argument("--full", action="store_true", help="run long baselines to completion, and check accuracies")
    parser.add_argument("--data-root", type=Path, default=Path("../shared/data"), help="the datasets' directory")
    parser.add_argument("--images", type=Path, help="encode the images in this directory instead")
    parser.add_argument("--count", type=int, help="the number of images to encode")
    parser.add_argument("--workspace", type=Path, help="the feature cache of the accuracy checks")
    parser.add_argument("--backbone", default="ViT-B-16-quickgelu")
    parser.add_argument("--pretrained", default="openai")
    parser.add_argument("--datasets", type=lambda names: tuple(names.split(",")), help="for int8-accuracy")
    parser.add_argument("--device", default="cpu", help="for every benchmark except gpu")
    arguments = vars(parser.parse_args())
    default_names = [name for name in BENCHMARKS if arguments["full"] or name not in FULL_ONLY_BENCHMARKS]
    names = arguments.pop("names") or default_names
    for name in names:
        if name not in BENCHMARKS:
            parser.error(f"BENCHMARK must be one of {', '.join(BENCHMARKS)}, got {name!r}")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} cores")
    with TemporaryDirectory() as scratch_directory:
        config = BenchmarkConfig(Path(scratch_directory), **arguments)
        for name in names:
            run_benchmark = resolve_name(f"{__package__}.{BENCHMARKS[name]}")
            for result in run_benchmark(config):
                print(f"\n{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
