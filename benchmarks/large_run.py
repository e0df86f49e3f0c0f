"""Measure the time and peak memory of the evaluation flow from features onward, on synthetic features.

python -m benchmarks.large_run [IMAGESxCLASSES ...]
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

from nerp.data.dataset import Dataset, HashedImages, Split
from nerp.features import Features
from nerp.flows.evaluate import evaluate_datasets
from nerp.flows.execution.launch import run_flow
from nerp.utils.arrays import make_row_slices

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import fakes
from support.clusters import Clusters

DEFAULT_SIZES = ("100000x1000", "1000000x1000", "50000x21000")
FEATURE_DIM = 512
MAX_TRAINING_IMAGES = 100_000
CLASS_PREFIX = "class "


def create_split(name, image_count, class_count):
    labels = (index % class_count for index in range(image_count))
    return Split.from_items((f"/data/{name}/{label}/image{index}.jpg", label) for index, label in enumerate(labels))


def create_patches(image_count, class_count):
    """Return, by import path, replacements for the functions that read files or run a model."""
    clusters = Clusters(class_count, width=FEATURE_DIM, bias=0.7)
    names = tuple(f"{CLASS_PREFIX}{label:05}" for label in range(class_count))
    train = create_split("train", min(image_count, MAX_TRAINING_IMAGES), class_count)
    test = create_split("test", image_count, class_count)
    dataset = Dataset("large", Path("/data"), False, names, train, Split.from_items(), test)

    def hash_images(context, split):
        digests = np.array([f"{hash(path) % 2**128:032x}" for path in split.paths], object)
        return HashedImages(split.paths, split.labels, digests)

    def extract_image_features(context, model, dataset, images):
        labels = [int(path.split("/")[3]) for path in images.paths]
        vectors = np.empty((len(images), FEATURE_DIM), np.float32)
        for rows in make_row_slices(len(images), FEATURE_DIM):
            vectors[rows] = clusters.sample_features(labels[rows])
        return Features.from_arrays(vectors, vectors, None, images.digests, "synthetic")

    def get_text_feature(text):
        is_class = text.startswith(CLASS_PREFIX)
        return clusters.prototypes[int(text.removeprefix(CLASS_PREFIX))] if is_class else clusters.neutral

    def extract_text_features(context, encoder, texts):
        return np.array([get_text_feature(text) for text in texts], np.float32)

    return {
        "nerp.data.protocols.open_run_dataset": lambda *_: dataset,
        "nerp.tasks.data.find_leaked_images": lambda *_: {},
        "nerp.tasks.data.hash_images": hash_images,
        "nerp.pipeline.mean_image.compute_mean_pixels": lambda *_: (None, {}),
        "nerp.pipeline.feature_cache.extract_dataset_features": extract_image_features,
        "nerp.pipeline.class_features.extract_text_features": extract_text_features,
    }


def measure_run(image_count, class_count):
    """Fit every corrector on every type of evidence. Return the seconds, the peak bytes and the accuracies."""
    with TemporaryDirectory() as workspace, ExitStack() as patches:
        for target, replacement in create_patches(image_count, class_count).items():
            patches.enter_context(mock.patch(target, replacement))
        options = {"workspace": workspace, "backbone": fakes.save_random_clip(Path(workspace, "clip")), "seeds": [1]}
        start = time.perf_counter()
        report = run_flow(evaluate_datasets, datasets=["large"], evidence="base,pool,novel-val,test-pool", **options)
        seconds = time.perf_counter() - start
    accuracy = {row["corrector"]: row["accuracy"] for row in report.rows}
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, accuracy


def main():
    for size in sys.argv[1:] or DEFAULT_SIZES:
        image_count, class_count = map(int, size.split("x"))
        # A new process for each size, so that its peak memory is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            seconds, peak_bytes, accuracy = executor.submit(measure_run, image_count, class_count).result()
        print(
            f"{image_count:,} images, {class_count:,} classes: {seconds:.0f} s, peak {peak_bytes / 1e9:.2f} GB;",
            f"accuracy {accuracy['none']:.1f}, with the pool head {accuracy['pool']:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
