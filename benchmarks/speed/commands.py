"""A whole command whose results are all cached."""

from benchmarks.scale import measure_repeated_run
from benchmarks.speed.harness import Check, Result


def benchmark_cached_run(config):
    for running_server, variant in ((False, "without a running server"), (True, "on a running server")):
        baseline_seconds, seconds, opened_images = measure_repeated_run(None, 3, running_server)
        check = Check(f"{len(opened_images)} images opened, expected 0", not opened_images)
        workload = f"a repeated `nerp run all` on 11 miniature datasets, {variant}"
        yield Result(workload, "a flow with as many empty tasks", baseline_seconds, seconds, 0.5, check)
