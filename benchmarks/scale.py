"""Time a repeated run, a workspace with many runs, and a million cached features.

python benchmarks/scale.py [repeat] [publish] [read] [manifest] [--data-root DIR]
"""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from unittest import mock

import numpy as np
import pyarrow as pa
import typer

from nerp.cli import NO_ANALYTICS
from nerp.data.protocols import get_suite_names
from nerp.data.readers.factory import read_labelled_images
from nerp.evaluation.summary import load_run_report
from nerp.flows.evaluate import evaluate_datasets
from nerp.flows.execution.launch import run_flow
from nerp.flows.execution.server import start_server, wait_for_server
from nerp.store import database, records
from nerp.store.vectors import VectorStore
from nerp.store.workspace import Workspace
from nerp.utils.processes import LOOPBACK, find_free_port
from nerp.utils.unreadable import Unreadable

# As many empty stages as the real run has, launched as `nerp run` launches them.
EMPTY_FLOW_SCRIPT = """
import sys
from nerp.config.options import Options
from nerp.flows.execution.launch import define_flow, run_flow
from nerp.tasks.caching import task

@task
def run_empty_stage():
    pass

@define_flow("empty", Options)
def run_empty_stages(stage_count: int, **overrides):
    for _ in range(stage_count):
        run_empty_stage()

run_flow(run_empty_stages, stage_count=int(sys.argv[1]))
"""


def measure_repeated_run(data_root=None, round_count=3, running_server=False):
    """Return the seconds of an empty flow and of a cached `nerp run all`, and the images that the latter opens.

    Without `data_root` it runs on 11 miniature datasets and the tests' tiny CLIP.
    """
    os.environ.pop("PREFECT_API_URL", None)
    with TemporaryDirectory() as temporary, ExitStack() as stack:
        directory = Path(temporary)
        options = {"data_root": data_root} if data_root else create_miniature_datasets(directory)
        options["workspace"] = directory / "work"
        stage_count, opened_images = trace_repeated_run(options)

        env = os.environ | NO_ANALYTICS
        if running_server:
            port = find_free_port()
            env["PREFECT_API_URL"] = f"http://{LOOPBACK}:{port}/api"
            service = stack.enter_context(start_server(port, directory / "prefect", directory / "server.log"))
            wait_for_server(service, env["PREFECT_API_URL"])

        script = directory / "empty_flow.py"
        script.write_text(EMPTY_FLOW_SCRIPT)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        commands = [script, str(stage_count)], ["-m", "nerp.cli", "run", "all", *flags]
        timings = [[time_python(command, env) for command in commands] for _ in range(round_count)]
    baseline_seconds, seconds = map(statistics.median, zip(*timings, strict=True))
    return baseline_seconds, seconds, opened_images


def create_miniature_datasets(directory):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import fakes

    for name in get_suite_names("base-to-novel", ""):
        fakes.create_standard_dataset(directory / "data", name)
    return {"data_root": directory / "data", "backbone": fakes.save_random_clip(directory / "tiny")}


def trace_repeated_run(options):
    """Run twice with `options`, and return the second run's number of stages and the images that it opened."""
    run_flow(evaluate_datasets, datasets="all", **options)
    opened_paths = []
    sys.addaudithook(lambda event, details: event == "open" and opened_paths.append(str(details[0])))
    with mock.patch("nerp.tasks.caching.is_in_flow_run", return_value=False) as stage_check:  # each stage calls it
        run_flow(evaluate_datasets, datasets="all", **options)
    return stage_check.call_count, [path for path in opened_paths if path.lower().endswith((".jpg", ".jpeg", ".png"))]


def time_python(arguments, env):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=env, check=True, capture_output=True)
    return time.perf_counter() - start


def measure_publishing(run_count=1000):
    """Return the seconds to publish and report a run in a workspace that has `run_count` runs."""
    with TemporaryDirectory() as directory:
        workspace, tables = Workspace(Path(directory)), create_synthetic_run()
        records.write_run(workspace, "0", tables)
        for index in range(1, run_count):  # the large tables are links to the first run's, or this would take minutes
            records.write_run(workspace, str(index), {n: parts for n, parts in tables.items() if len(parts[0]) < 5000})
            for file in (workspace.records / "runs/0").iterdir():
                if not (link := workspace.records / "runs" / str(index) / file.name).exists():
                    link.hardlink_to(file)
        database.refresh_snapshot(workspace)
        start = time.perf_counter()
        records.write_run(workspace, "latest", tables)
        load_run_report(workspace, "latest")
        return time.perf_counter() - start


def create_synthetic_run(datasets=11, seeds=3):
    """Return tables of random values in the shape of a run with 1,000 classes in every dataset."""
    random = np.random.default_rng(0)

    def create_table(rows_per_job, numeric_columns="", **constants):
        job = np.arange(datasets * seeds).repeat(rows_per_job)
        columns = {"dataset": (job // seeds).astype(str), "seed": job % seeds}
        columns |= {name: random.random(len(job)) for name in numeric_columns.split()}
        return [pa.table(columns | {name: pa.repeat(value, len(job)) for name, value in constants.items()})]

    run = {"protocol": "base-to-novel", "finished_at": records.get_utc_now(), "options": "{}", "work": "{}"}
    return {
        "runs": [pa.Table.from_pylist([run])],
        "scores": create_table(8, "base novel accuracy", tuner="coop", corrector="nerp", evidence="base"),
        "changes": create_table(21, images=1000, flips=10, fixed=6, broken=4),
        "calibrations": create_table(9, "tau delta intercept support"),
        "calibration_edges": create_table(100, "delta wins losses"),
        "calibration_surface": create_table(200, "tau delta wins losses"),
        "priors": create_table(2000, "text image text_residual image_residual", class_name="a class"),
        "predictions": create_table(1000, path="/data/image.jpg", label="a class"),
        "flips": create_table(200, "margin prior_gap"),
        "models": create_table(1, file="model.safetensors"),
        "graphs_used": create_table(1, name="graph"),
        "skipped_images": create_table(1, path="/data/image.jpg"),
    }


def measure_reading(count=1_000_000, width=512):
    """Return the seconds to read `count` cached features, and the increase of a new process's peak memory."""
    with TemporaryDirectory() as directory:
        vector = np.random.default_rng(0).random(width, np.float32)
        unreadable = Unreadable("not an image")
        rows = ((key, vector if index % 10_000 else unreadable) for index, key in enumerate(make_digests(count)))
        VectorStore(Workspace(Path(directory)), "synthetic").write(rows)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(read_vectors, directory, count).result()


def measure_manifest(count=1_000_000):
    with TemporaryDirectory() as directory:
        rows = (f"images/c{n % 1000}/{n}.jpg,c{n % 1000},{'train' if n % 7 else 'test'}\n" for n in range(count))
        Path(directory, "manifest.csv").write_text("path,label,split\n" + "".join(rows))
        start = time.perf_counter()
        read_labelled_images(Path(directory, "manifest.csv"), None)
        return time.perf_counter() - start


def make_digests(count):
    return [f"{index:032x}" for index in range(count)]


def read_vectors(directory, count):
    keys, start = make_digests(count), time.perf_counter()
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    VectorStore(Workspace(Path(directory)), "synthetic").read(keys)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def main(
    parts: Annotated[list[str] | None, typer.Argument(help="Any of repeat, publish, read and manifest.")] = None,
    data_root: Path | None = None,
    rounds: int = 3,
):
    if "repeat" in (parts or ["repeat"]):
        for running_server, setting in ((False, "without a server"), (True, "on a running server")):
            baseline, seconds, opened_images = measure_repeated_run(data_root, rounds, running_server)
            if opened_images:
                raise SystemExit(f"The repeated run opened {len(opened_images)} images, such as {opened_images[0]}.")
            print(f"repeated run, {setting}: {seconds:.1f} s, empty flow {baseline:.1f} s, {seconds / baseline:.2f}×")
    if "publish" in (parts or ["publish"]):
        print(f"publishing among 1,000 runs: {measure_publishing():.1f} s")
    if "manifest" in (parts or ["manifest"]):
        print(f"reading a manifest of a million rows: {measure_manifest():.1f} s")
    if "read" in (parts or ["read"]):
        seconds, peak = measure_reading()
        print(f"reading a million features of 2.05 GB: {seconds:.1f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
