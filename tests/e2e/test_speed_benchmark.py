"""The speed benchmarks on the tiny CLIP, so that they stay in sync with the code that they time."""

import subprocess
import sys

import pytest

from support import fakes
from support.system import PROJECT


@pytest.mark.parametrize(
    ("arguments", "result_count"),
    [(["encode", "prototypes", "steps", "cocoop"], 9), (["coop", "--full"], 1), (["engines"], 2)],
)
def test_benchmarks_run_and_pass_their_checks(tmp_path, monkeypatch, tiny_clip, arguments, result_count):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("eurosat", "oxford_flowers"):
        fakes.create_standard_dataset(tmp_path, name)
    fakes.create_directory_dataset(tmp_path / "cifar100")
    (tmp_path / "splits").mkdir()
    (tmp_path / "splits/imagenet_classnames.txt").write_text("\n".join(fakes.CLASSES))

    command = [sys.executable, "-m", "benchmarks.speed", *arguments, "--backbone", tiny_clip, "--data-root", tmp_path]
    process = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert (process.stdout.count("ratio"), process.stdout.count("passed")) == (result_count, result_count), (
        process.stdout + process.stderr
    )
