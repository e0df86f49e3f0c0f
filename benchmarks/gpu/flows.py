"""Whole flows on a full-size backbone: `run` for each tuner, then `fit` and `predict`."""

import json
import time

import duckdb
import numpy as np

import nerp
from benchmarks.speed import synthetic
from benchmarks.speed.harness import Check
from nerp.flows.evaluate import evaluate_datasets
from nerp.flows.execution.launch import run_flow
from nerp.models.tuners.registry import TUNERS

CLASS_NAMES = ("ant", "bee", "cat", "dog", "eel", "fox")
SHOT_COUNT = 4
SEEDS = [1, 2, 3]
MAX_PROBABILITY_ERROR = 0.05


def check_flows(config):
    dataset_directory = config.scratch_directory / "animals"
    directories = [dataset_directory / split / name for split in ("train", "test") for name in CLASS_NAMES]
    synthetic.write_jpegs([directory / f"{index}.jpg" for directory in directories for index in range(6)], (500, 375))
    options = {
        "backbone": config.backbone,
        "device": config.device,
        "workspace": config.scratch_directory / "workspace",
        "shots": SHOT_COUNT,
        "epochs": 5,
    }
    for tuner in TUNERS:
        yield _check_evaluation(dataset_directory, tuner, options)
    yield _check_classifier(dataset_directory, config.scratch_directory / "model", options)


def _check_evaluation(dataset_directory, tuner, options):
    start = time.perf_counter()
    report = run_flow(evaluate_datasets, datasets=[str(dataset_directory)], tuner=tuner, seeds=SEEDS, **options)
    seconds = time.perf_counter() - start
    with duckdb.connect(report.database, read_only=True) as database:
        (work,) = database.execute("SELECT work FROM runs WHERE run_id = ?", [report.run_id]).fetchone()
        files = database.execute("SELECT DISTINCT file FROM models WHERE run_id = ?", [report.run_id]).fetchall()
    step_count = json.loads(work)["training steps"]
    description = f"run --tuner {tuner}: {step_count} steps and {len(files)} models in {seconds:.1f} s"
    return Check(description, len(files) == len(SEEDS))


def _check_classifier(dataset_directory, model_directory, options):
    nerp.fit(model_directory, train=dataset_directory / "train", tuner="mmrl", corrector="blend", **options)
    image_directory = dataset_directory / "test/ant"
    actual = nerp.Classifier.load(model_directory, device=options["device"]).predict(image_directory)
    expected = nerp.Classifier.load(model_directory, device="cpu", precision="fp32").predict(image_directory)
    error = np.abs(np.subtract([row.score for row in actual], [row.score for row in expected])).max()
    description = f"fit and predict: scores within {error:.4f} of the CPU's, at most {MAX_PROBABILITY_ERROR}"
    return Check(description, error <= MAX_PROBABILITY_ERROR)
