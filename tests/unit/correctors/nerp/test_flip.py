import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nerp
from nerp.utils import arrays


@given(seed=st.integers(0, 10_000), class_count=st.integers(1, 7), tau=st.integers(-2, 2), beta=st.integers(-1, 1))
def test_flip_matches_definition_with_ties(seed, class_count, tau, beta):
    rng = np.random.default_rng(seed)
    logits, prior = rng.integers(0, 5, (12, class_count)), rng.integers(0, 4, class_count)
    pairs = rng.integers(0, class_count, (rng.integers(0, 9), 2)).tolist()

    def flip_row(row):
        i = row.argmax()
        neighbours = [j for j in range(class_count) if j != i and ([i, j] in pairs or [j, i] in pairs)]
        eligible = [j for j in neighbours if prior[i] - prior[j] >= tau - beta and row[i] - row[j] <= 1]
        return max(eligible, key=lambda j: row[j], default=i)

    assert nerp.flip(logits, prior, pairs, tau=tau, delta=1, intercept=beta).tolist() == [
        flip_row(row) for row in logits
    ]


@pytest.mark.parametrize("gates", [{}, {"min_entropy": 0.6, "max_confidence": 0.9}])
def test_flip_handles_empty_graph_and_empty_batch(gates):
    logits, prior = [[1.0, 0.8], [0.8, 1.0], [9.0, 0.0]], [1.0, 0.0]
    assert nerp.flip(logits, prior, [(0, 1)], tau=0, delta=1, **gates).tolist() == [1, 1, 0]
    assert nerp.flip(logits, prior, [], tau=0, delta=1, **gates).tolist() == [0, 1, 0]
    assert nerp.flip(np.empty((0, 2)), prior, [(0, 1)], tau=0, delta=1, **gates).tolist() == []


@pytest.mark.parametrize("delta", [[[0.1, 0.5]], {(1, 0): 0.5}])
def test_flip_accepts_delta_per_direction(delta):
    assert nerp.flip([[1.0, 0.8], [0.8, 1.0]], [0, 0], [(0, 1)], tau=0, delta=delta).tolist() == [0, 0]


def test_flip_returns_tensor_for_tensor_input():
    logits = torch.tensor([[1.0, 0.8]], dtype=torch.bfloat16, requires_grad=True)
    labels = nerp.flip(logits, torch.tensor([1.0, 0.0]), torch.tensor([[0, 1]]), tau=0, delta=1)
    assert (labels.dtype, labels.tolist()) == (torch.int64, [1])


def test_flip_is_independent_of_chunk_size(monkeypatch):
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(50, 6)), rng.normal(size=6), [(0, 1), (1, 2), (3, 5), (1, 4)]
    unchunked = nerp.flip(*arguments, tau=0, delta=2)
    monkeypatch.setattr(arrays, "CELLS_PER_CHUNK", 7)
    assert nerp.flip(*arguments, tau=0, delta=2).tolist() == unchunked.tolist() != arguments[0].argmax(1).tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"prior": [0, 0, 0]}, "logits must have the shape"),
        ({"pairs": [(0, -1)]}, "class indices"),
        ({"pairs": [(0, 2)]}, "class indices"),
        ({"logits": [[float("nan"), 1]]}, "NaN"),
        ({"delta": [1, 2, 3]}, "delta must have the shape"),
        ({"rule": "xor"}, "rule must be"),
    ],
)
def test_flip_rejects_invalid_input(overrides, message):
    with pytest.raises(ValueError, match=message):
        nerp.flip(**{"logits": [[1, 0]], "prior": [0, 0], "pairs": [(0, 1)], "tau": 0, "delta": 1, **overrides})
