import numpy as np

from nerp.correctors.nerp import neighbours


def test_nearest_neighbours_ignore_neutral_direction(monkeypatch):
    monkeypatch.setattr(neighbours, "ROWS_PER_CHUNK", 2)
    vectors = np.array([[9, 1, 0.0], [9, 0, 1], [0.1, 1, 0.1], [0, 0.2, 1], [0, -1, -1]])
    nearest = neighbours.find_nearest_neighbours(vectors, np.array([1.0, 0, 0]), 1)
    assert nearest[:4, 0].tolist() == [2, 3, 0, 1]
