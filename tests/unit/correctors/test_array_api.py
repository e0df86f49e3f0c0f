import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerp
from support.clusters import Clusters
from support.docs import read_code_blocks

NAN = float("nan")
EYE = np.eye(3)
VALID_ARGUMENTS = {
    "prior": {"prototypes": EYE, "neutral": EYE[0], "mean_image": EYE[1], "logit_scale": 100},
    "look_alikes": {"prototypes": EYE, "neutral": EYE[0]},
    "calibrate": {"logits": EYE, "labels": [0, 1, 2], "prior": EYE[0], "pairs": [(0, 1)]},
    "flip": {"logits": EYE, "prior": EYE[0], "pairs": [(0, 1)], "tau": 0, "delta": 1, "intercept": 0, "min_entropy": 1},
    "score": {"labels": [0, 1, 2], "original": [0, 1, 1], "truth": [0, 1, 2]},
    "fit": {"features": EYE, "prototypes": EYE, "labels": [0, -1, 2], "logit_scale": 100},
    "predict": {"features": EYE},
}


def get_function(name):
    return {"fit": nerp.PoolHead.fit, "predict": nerp.PoolHead.fit(EYE, EYE).predict}.get(name) or getattr(nerp, name)


def test_documented_examples_improve_accuracy():
    clusters = Clusters(10)
    (val_features, val_labels), (features, test_labels) = (
        clusters.sample_images([30] * 10),
        clusters.sample_images([100] * 10),
    )
    namespace = {
        "prototypes": clusters.prototypes,
        "neutral": clusters.neutral,
        "mean_image": val_features.mean(axis=0),
    }
    namespace |= {"val_features": val_features, "val_labels": val_labels, "features": features, "truth": test_labels}
    namespace["pool_features"] = clusters.sample_images([50] * 10)[0]
    for block in read_code_blocks("reference/python-api.md", "python", "Functions on arrays"):
        exec(block, namespace)
        assert namespace["result"].gain > 1


@pytest.mark.parametrize(
    ("name", "argument"), [(name, argument) for name in VALID_ARGUMENTS for argument in VALID_ARGUMENTS[name]]
)
def test_nan_or_invalid_shape_error_names_argument(name, argument):
    get_function(name)(**VALID_ARGUMENTS[name])
    value = np.array(VALID_ARGUMENTS[name][argument], dtype=float)
    with_nan = value.copy()
    with_nan.flat[-1] = NAN
    for invalid_value in (with_nan, np.zeros((4, 4, 4)), [[1, 2], [3]], "text"):
        with pytest.raises(ValueError, match=f"^{argument} must"):
            get_function(name)(**VALID_ARGUMENTS[name] | {argument: invalid_value})


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("calibrate", "labels", [0, 1, 3]),
        ("calibrate", "labels", [0, 1]),
        ("calibrate", "labels", -EYE),
        ("calibrate", "pairs", [(0, 3)]),
        ("flip", "pairs", [(-1, 0)]),
        ("flip", "delta", {(0, 7): 1.0}),
        ("fit", "labels", [0, -2, 1]),
        ("fit", "features", np.eye(4)),
        ("score", "labels", [0, 1, -1]),
    ],
)
def test_out_of_range_error_names_argument(name, argument, value):
    with pytest.raises(ValueError, match=f"^{argument} must"):
        get_function(name)(**VALID_ARGUMENTS[name] | {argument: value})


@given(seed=st.integers(0, 2**32), class_count=st.integers(2, 12), count=st.integers(1, 4))
def test_flip_follows_edges_and_is_permutation_equivariant(seed, class_count, count):
    rng = np.random.default_rng(seed)
    prototypes, neutral, logits = (rng.normal(size=size) for size in ((class_count, 8), 8, (30, class_count)))

    def correct_labels(rows, order):
        pairs = nerp.look_alikes(prototypes[order], neutral, count)
        labels = nerp.flip(logits[rows][:, order], nerp.prior(prototypes[order], neutral), pairs, tau=0, delta=1.5)
        return order[labels], {frozenset(order[pair].tolist()) for pair in pairs}

    labels, edges = correct_labels(np.arange(30), np.arange(class_count))
    flips = {frozenset(endpoints) for endpoints in zip(logits.argmax(axis=1).tolist(), labels.tolist(), strict=True)}
    assert {endpoints for endpoints in flips if len(endpoints) == 2} <= edges
    rows = rng.permutation(30)
    permuted_labels, permuted_edges = correct_labels(rows, rng.permutation(class_count))
    assert (permuted_labels.tolist(), permuted_edges) == (labels[rows].tolist(), edges)
