"""`Job`: one model to tune with one seed, and the datasets to test it on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nerp.data.dataset import Dataset, HashedImages
from nerp.data.protocols import Scope
from nerp.models.tuned_model import TunedModel
from nerp.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class Job:
    source: Dataset
    base: Scope  # the source's classes that the model is tuned on
    targets: list[Dataset]
    seed: int
    model: TunedModel
    shots: HashedImages
    validation: HashedImages  # of all the source's classes
    mean_images: Mapping[str, Floats]  # the pixels of `--mean-image`, by the name of each dataset that has one
    checkpoint_digest: str | None  # the same for all seeds
    graphs: Mapping[tuple[str, str], Ints] = field(default_factory=dict)  # by dataset name and scope name
    graph_sources: Mapping[str, tuple[str, str | None]] = field(default_factory=dict)  # source and model, by target

    def get_pairs(self, dataset: Dataset, scope: Scope) -> Ints:
        """Return the edges [P, 2] of the graph of `dataset` and `scope`, or none if no corrector needs that graph."""
        return self.graphs.get((dataset.name, scope.name), np.empty((0, 2), np.int64))
