"""The flip and its calibration, on synthetic logits with a class bias."""

from functools import partial
from itertools import product

import numpy as np

import nerp
from benchmarks.speed.harness import Check, Result, time_interleaved
from nerp.correctors.nerp.calibration import TAUS
from nerp.correctors.nerp.candidates import DELTAS

IMAGE_COUNT = 50_000
CLASS_COUNT = 500
PAIR_COUNT = 4_000


def benchmark_flip(config):
    logits, _, prior, pairs = _generate_problem()
    baseline, timing = time_interleaved(
        lambda: logits.argmax(axis=1), lambda: nerp.flip(logits, prior, pairs, tau=0.0, delta=2.0), repeats=15
    )
    edges = {*map(tuple, pairs.tolist()), *map(tuple, pairs[:, ::-1].tolist())}

    def flip_row(row):
        top = int(row.argmax())
        neighbours = [index for index in range(CLASS_COUNT) if (top, index) in edges]
        candidates = [index for index in neighbours if prior[top] >= prior[index] and row[top] - row[index] <= 2]
        return max(candidates, key=row.__getitem__, default=top)

    matches_reference = timing.output[:1000].tolist() == [flip_row(row) for row in logits[:1000]]
    flip_rate = np.mean(timing.output != baseline.output)
    check = Check(f"{flip_rate:.0%} flipped; 1,000 rows equal to a Python loop", matches_reference)
    workload = f"nerp.flip on {IMAGE_COUNT:,} × {CLASS_COUNT} logits, {PAIR_COUNT:,} edges"
    yield Result(workload, "one argmax", baseline.seconds, timing.seconds, 0.25, check, IMAGE_COUNT)


def benchmark_calibration(config):
    logits, labels, prior, pairs = _generate_problem()
    correct_count = (logits.argmax(axis=1) == labels).sum()

    def compute_gains():
        predictions = (nerp.flip(logits, prior, pairs, tau=tau, delta=delta) for tau, delta in product(TAUS, DELTAS))
        return [(predicted == labels).sum() - correct_count for predicted in predictions]

    for transfer, variant in ((True, "one rule"), (False, "a cross-validated δ for each edge as well")):
        calibrate = partial(nerp.calibrate, logits, labels, prior, pairs, transfer=transfer)
        baseline, timing = time_interleaved(compute_gains, calibrate)
        gains = np.subtract(*timing.output.surface).ravel()
        check = Check("equal gain at every grid point", np.array_equal(gains, baseline.output))
        workload = f"calibration over {len(gains)} grid points on the same logits: {variant}"
        yield Result(workload, "one nerp.flip per grid point", baseline.seconds, timing.seconds, 10, check)


def _generate_problem():
    """Return logits, labels, a prior and pairs. As with CLIP, accuracy is about 70%, and most errors are on an edge."""
    generator = np.random.default_rng(0)
    pairs = np.column_stack(np.triu_indices(CLASS_COUNT, k=1))
    pairs = pairs[generator.choice(len(pairs), PAIR_COUNT, replace=False)]
    similarity = 11 * np.eye(CLASS_COUNT, dtype=np.float32)
    similarity[pairs[:, 0], pairs[:, 1]] = similarity[pairs[:, 1], pairs[:, 0]] = generator.uniform(2, 8, PAIR_COUNT)
    labels = generator.integers(CLASS_COUNT, size=IMAGE_COUNT)
    prior = generator.normal(size=CLASS_COUNT).astype(np.float32)
    noise = 2 * generator.standard_normal((IMAGE_COUNT, CLASS_COUNT), np.float32)
    return similarity[labels] + prior + noise, labels, prior, pairs
