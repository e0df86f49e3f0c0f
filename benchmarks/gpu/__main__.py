"""Run the CUDA tests, a flow for each tuner, `fit` and `predict`, and the speed benchmarks, and write one report."""

import argparse
import platform
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import open_clip
import torch

from benchmarks.speed import synthetic
from nerp.backbones.devices.cpu import count_decoding_cores

PROJECT = Path(__file__).resolve().parents[2]
STAGES = ("tests", "flows", "encoding", "cuda-graphs", "training", "jpeg-decoding")
SMOKE_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 12, "width": 64, "patch_size": 16},
    "text_cfg": {"width": 32, "heads": 2, "layers": 12},
}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--weights", type=Path, help="an open_clip checkpoint of ViT-B/16; random weights by default")
    parser.add_argument("--timeout", type=float, default=460, help="in seconds, for all stages together")
    parser.add_argument("--smoke", action="store_true", help="use the CPU, a tiny model and few images")
    arguments = parser.parse_args()
    if not (arguments.smoke or torch.cuda.is_available()):
        parser.error("no GPU is available; --smoke checks the installation on the CPU")
    return arguments


def describe_machine(arguments):
    device_name = "CPU" if arguments.smoke else torch.cuda.get_device_name()
    return (
        f"{device_name}, {count_decoding_cores()} cores, Python {platform.python_version()}, "
        f"torch {torch.__version__}, {'given' if arguments.weights else 'random'} weights"
    )


def build_command(stage, backbone, scratch_directory, smoke):
    if stage == "tests":
        return [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", PROJECT / "tests/integration/test_cuda.py"]
    command = [sys.executable, "-P", "-u", "-m", "benchmarks.gpu.stages", stage, backbone, scratch_directory / stage]
    return [*command, "--smoke"] if smoke else command


def run_stage(command, log_path, timeout):
    """Run `command` in its own process, so that a CUDA error cannot affect later stages. Return its status."""
    with log_path.open("w") as log:
        try:
            process = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, timeout=max(timeout, 0))
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
    return "passed" if process.returncode == 0 else "FAILED"


def main():
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.timeout
    report = f"# nerp on {describe_machine(arguments)}\n"
    print(report, flush=True)
    statuses = set()
    with TemporaryDirectory() as scratch_name:
        scratch_directory = Path(scratch_name)
        model_config = SMOKE_CONFIG if arguments.smoke else open_clip.get_model_config("ViT-B-16-quickgelu")
        backbone = synthetic.save_backbone(model_config, scratch_directory / "backbone", arguments.weights)
        for stage in arguments.stages:
            start = time.monotonic()
            log_path = scratch_directory / f"{stage}.log"
            command = build_command(stage, backbone, scratch_directory, arguments.smoke)
            status = run_stage(command, log_path, deadline - start)
            statuses.add(status)
            section = f"\n## {stage}: {status} in {time.monotonic() - start:.0f} s\n\n```\n{log_path.read_text()}```\n"
            print(section, flush=True)
            report += section
            arguments.report.write_text(report)
    sys.exit(statuses != {"passed"})


if __name__ == "__main__":
    main()
