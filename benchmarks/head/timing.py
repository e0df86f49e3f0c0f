"""Time the head's `fit` and `predict` on synthetic clusters of 512 features."""

from time import perf_counter

import numpy as np

import nerp
from benchmarks.accuracy.data import print_table
from nerp.utils.arrays import normalize_rows

SIZES = ((500, 20), (10_000, 100), (100_000, 30), (100_000, 100), (100_000, 1000))
FEATURE_COUNT = 512


def print_timings():
    random = np.random.default_rng(0)

    def sample_unit_vectors(count):
        return normalize_rows(random.standard_normal((count, FEATURE_COUNT), np.float32))

    rows = []
    for image_count, class_count in SIZES:
        centres = sample_unit_vectors(class_count)
        prototypes = np.eye(FEATURE_COUNT)[0] + 0.25 * (centres + sample_unit_vectors(class_count))
        features = 0.5 * sample_unit_vectors(image_count) + FEATURE_COUNT**-0.5
        features += 0.3 * centres[random.integers(class_count, size=image_count)]
        duplicate_count = image_count // 100  # as in a real pool, so that the geometry is computed twice
        features[:duplicate_count] = features[-duplicate_count:]
        start = perf_counter()
        head = nerp.PoolHead.fit(features, prototypes)
        fit_end = perf_counter()
        head.predict(features)
        predict_seconds = perf_counter() - fit_end
        rows.append((f"{image_count:,}", f"{class_count:,}", f"{fit_end - start:.2f}", f"{predict_seconds:.2f}"))
    print_table("Seconds", ("images", "classes", "fit", "predict the same images"), rows)
