"""Pack nerp, its GPU checks and the wheels that a CUDA image lacks, for a machine without network access."""

import argparse
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import PackageNotFoundError, distribution
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = Path(__file__).resolve().parents[2]
PART_BYTES = 60_000_000
CHECK_FILES = ("pyproject.toml", "benchmarks", "tests/conftest.py", "tests/support", "tests/integration/test_cuda.py")
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(5, 35)] + ["manylinux2014_x86_64"]
# The target machine provides these, with their dependencies.
PREINSTALLED = {
    *("torch", "torchvision", "numpy", "scipy", "scikit-learn", "pyarrow", "pytest", "hypothesis"),
    *("onnx", "onnxruntime", "onnxscript", "huggingface-hub", "safetensors", "tokenizers"),
}
UNUSED = {"imagecodecs", "plotly"}  # large, and not imported by the checks
ADDITIONAL = {"tzdata", "nvidia-nvimgcodec-cu13", "nvidia-nvjpeg"}  # for Prefect on Python 3.12, and `jpeg_decoding`


def find_requirements(python_version):
    """Return the missing dependencies of nerp on `python_version`, pinned to the versions that are installed here."""
    environment = {"python_version": python_version, "python_full_version": f"{python_version}.0"}
    requirements = {}
    visited = set()
    pending = [("nerp-vlm", "")]
    while pending:
        name, extra = pending.pop()
        if (name, extra) in visited or name in PREINSTALLED | UNUSED:
            continue
        visited.add((name, extra))
        try:
            package = distribution(name)
        except PackageNotFoundError:
            requirements[name] = name
            continue
        requirements[name] = f"{name}=={package.version}"
        for requirement in map(Requirement, package.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate(environment | {"extra": extra}):
                pending += [(canonicalize_name(requirement.name), extra) for extra in ("", *requirement.extras)]
    del requirements["nerp-vlm"]
    return sorted({*requirements.values(), *ADDITIONAL})


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def copy_tracked_files(destination):
    """Copy the files that git tracks, so that no stale build output enters the wheel."""
    listing = subprocess.run(["git", "ls-files", "-z"], cwd=PROJECT, check=True, capture_output=True, text=True)
    for name in filter(None, listing.stdout.split("\0")):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT / name, destination / name)


def write_archive(path, python_version, weights_path):
    source_directory = path.with_name("source")
    wheel_directory = path.with_name("wheels")
    copy_tracked_files(source_directory)
    run_pip("wheel", "--no-deps", "--wheel-dir", wheel_directory, source_directory)
    target = ["--python-version", python_version, *(f"--platform={platform}" for platform in PLATFORMS)]
    requirements = find_requirements(python_version)
    run_pip("download", "--no-deps", "--only-binary=:all:", "--dest", wheel_directory, *target, *requirements)
    with tarfile.open(path, "w", dereference=True) as archive:
        archive.add(wheel_directory, "wheels")
        for name in CHECK_FILES:
            archive.add(source_directory / name, f"project/{name}")
        if weights_path:
            archive.add(weights_path, f"weights/{weights_path.name}")


def split_archive(path, output_directory):
    for stale_part in output_directory.glob("part-*"):
        stale_part.unlink()
    with path.open("rb") as archive:
        for index in count():
            content = archive.read(PART_BYTES)
            if not content:
                break
            (output_directory / f"part-{index:02}").write_bytes(content)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.bundle", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu-bundle"))
    parser.add_argument("--python-version", default="3.12", help="of the target machine")
    parser.add_argument("--weights", type=Path, help="an open_clip checkpoint of ViT-B/16; random weights by default")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch_directory:
        archive_path = Path(scratch_directory, "bundle.tar")
        write_archive(archive_path, arguments.python_version, arguments.weights)
        split_archive(archive_path, arguments.output)
    shutil.copy(Path(__file__).with_name("run.sh"), arguments.output)
    print(f"Copy {arguments.output} to the GPU machine, and run `sh run.sh` there.")


if __name__ == "__main__":
    main()
