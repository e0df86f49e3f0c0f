"""Nearest neighbours among class features."""

from typing import Any

import numpy as np

from nerp.utils import validation
from nerp.utils.arrays import Floats, Ints, normalize_rows

ROWS_PER_CHUNK = 1024


def look_alikes(prototypes: Any, neutral: Any, count: int = 3) -> Ints:
    """Return undirected pairs [P, 2] that join each class to its nearest neighbours: a graph that needs no LLM.

    Args:
        prototypes: [C, D], the features of the class prompts.
        neutral: [D], the feature of a prompt that names no class.
        count: the number of neighbours per class.
    """
    prototypes = normalize_rows(validation.validate_float_array(prototypes, "prototypes", None, None))
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    if not len(prototypes):
        raise ValueError("prototypes must have a row for each class, got 0 rows")
    neutral = normalize_rows(validation.validate_float_array(neutral, "neutral", prototypes.shape[1]))
    neighbours = find_nearest_neighbours(prototypes, neutral, count)
    sources = np.arange(len(neighbours)).repeat(neighbours.shape[1])
    pairs = np.column_stack([sources, neighbours.ravel()])
    return np.unique(np.sort(pairs, axis=1), axis=0)


def find_nearest_neighbours(vectors: Floats, neutral: Floats, count: int) -> Ints:
    """Return the indices [C, count] of the nearest `vectors` by cosine, after projecting out the unit `neutral`.

    All prompts have a component in that direction, which makes generic names neighbours of every class. Subtracting
    the mean of `vectors` would also remove it, but then adding one class would change all other classes' neighbours.
    """
    residuals = vectors - np.outer(vectors @ neutral, neutral)
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-4)
    count = min(count, len(vectors) - 1)
    chunks = []
    for start in range(0, len(vectors), ROWS_PER_CHUNK):
        distances = -residuals[start : start + ROWS_PER_CHUNK] @ residuals.T
        np.fill_diagonal(distances[:, start:], np.inf)
        nearest = np.sort(distances.argpartition(count, axis=1)[:, :count], axis=1)
        order = np.take_along_axis(distances, nearest, axis=1).argsort(axis=1, kind="stable")
        chunks.append(np.take_along_axis(nearest, order, axis=1))
    return np.concatenate(chunks)
