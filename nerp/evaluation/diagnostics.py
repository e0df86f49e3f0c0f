"""The paper's diagnostics of a model's class bias, as rows of the tables `class_diagnostics` and `pair_maps`."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import scipy

from nerp.data.dataset import Dataset, HashedImages
from nerp.data.readers.parquet_images import get_display_path
from nerp.evaluation.result_tables import NamedTables, ScopeResult, prepend_columns
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.models.tuned_model import ClassFeatures
from nerp.utils.arrays import Floats, Ints, rank_in_group

MAPPED_PAIR_COUNT = 3
MAX_MAPPED_IMAGES_PER_CLASS = 100


def build_class_diagnostics(
    dataset: Dataset, classes: ClassFeatures, results: Sequence[ScopeResult], *, has_residual: bool
) -> NamedTables:
    """Yield each class's logit statistics in `results`, and its prototype's shift from tuning. Uses no test label."""
    base_count = results[-1].scope.base_count
    shifts = _compute_prototype_shifts(classes, base_count) if has_residual else {}
    for result in results:
        scope = result.scope
        predictions = result.predictions
        assert predictions is not None
        mean, mean_square, zero_shot_mean = predictions.logit_sums / max(1, len(predictions.original))
        labels = np.arange(scope.start, scope.stop)
        columns = {
            "label": labels,
            "class_name": dataset.unique_class_names[scope.columns],
            "is_base": labels < base_count,
            "mean_logit": mean,
            "logit_variance": (mean_square - mean**2).clip(0),
        }
        if has_residual:
            columns["zero_shot_mean_logit"] = zero_shot_mean
            columns |= {name: values[labels] for name, values in shifts.items()}
        yield "class_diagnostics", prepend_columns(pa.table(columns), scope=scope.name)


def compute_fraction_in_span(vectors: Floats, basis: Floats) -> Floats:
    """Return the fraction of the squared norm of each of `vectors` in the span of the orthonormal `basis` [D, K]."""
    return ((vectors @ basis) ** 2).sum(axis=1) / (vectors**2).sum(axis=1).clip(1e-20)


def build_pair_maps(
    dataset: Dataset, results: Sequence[ScopeResult], encode: Callable[[HashedImages], Features]
) -> NamedTables:
    """Yield the test images of the most confused pairs in `results`, projected on two principal components."""
    for result in results:
        scope = result.scope
        images = result.images
        assert images is not None and result.predictions is not None
        class_names = pa.array(dataset.unique_class_names[scope.columns])
        true_labels = images.labels - scope.start
        original_labels = result.predictions.original
        for rank, pair in enumerate(_find_top_confusions(true_labels, original_labels), start=1):
            rows = np.flatnonzero(np.isin(true_labels, pair))
            rows = rows[np.lexsort((images.digests[rows].astype(str), true_labels[rows]))]
            rows = rows[rank_in_group(true_labels[rows]) < MAX_MAPPED_IMAGES_PER_CLASS]
            points = _project_features(result.head, encode(images.take(rows)))
            if points.shape[1] != len(rows):  # a file was deleted after it was scored
                continue
            columns = {
                "path": list(map(get_display_path, images.paths[rows])),
                "x": points[0],
                "y": points[1],
                "true_label": class_names.take(true_labels[rows]),
                "original_label": class_names.take(original_labels[rows]),
            }
            class_a, class_b = class_names.take(pair).to_pylist()
            table = prepend_columns(pa.table(columns), scope=scope.name, rank=rank, class_a=class_a, class_b=class_b)
            yield "pair_maps", table


def _compute_prototype_shifts(classes: ClassFeatures, base_count: int) -> dict[str, Floats]:
    shift = (classes.t - classes.t0).astype(float)
    columns = {"shift": np.linalg.norm(shift, axis=1)}
    if base_count:
        basis = scipy.linalg.orth(classes.t0[:base_count].T.astype(float), rcond=1e-5)
        columns["shift_in_base_span"] = compute_fraction_in_span(shift, basis)
        columns["shift_in_span_by_chance"] = np.full(len(shift), basis.shape[1] / basis.shape[0])
    return columns


def _find_top_confusions(true_labels: Ints, predicted_labels: Ints) -> Ints:
    """Return the (true, predicted) pairs with the most errors, each in its more frequent direction only."""
    errors = np.column_stack([true_labels, predicted_labels])[true_labels != predicted_labels]
    pairs, counts = np.unique(errors, axis=0, return_counts=True)
    pairs = pairs[np.argsort(-counts, kind="stable")[: 2 * MAPPED_PAIR_COUNT]]
    _, first_indices = np.unique(np.sort(pairs, axis=1), axis=0, return_index=True)
    return pairs[np.sort(first_indices)[:MAPPED_PAIR_COUNT]]


def _project_features(head: LogitHead, features: Features) -> Floats:
    """Return the first two principal components of `features`, [2, N], or zeros if N < 2."""
    if len(features) < 2:
        return np.zeros((2, len(features)))
    vectors = head.mix_features(features.gather(features.tuned))
    left_vectors, singular_values, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    return (left_vectors * singular_values).T[:2].astype(float)
