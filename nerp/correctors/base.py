"""The corrector interface, and the data that a corrector is fitted on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, Self

import numpy as np

from nerp.correctors import CORRECTORS
from nerp.correctors.nerp.priors import Intercepts, Priors
from nerp.features import Features
from nerp.logit_head import LogitHead, ModelOutput
from nerp.utils.arrays import Floats, Ints, softmax

# `validation` is the labelled validation images only: a subset of `novel-val`, under whose name it is recorded.
Evidence = Literal["none", "base", "pool", "novel-val", "test-pool", "fixed", "validation"]


@dataclass(frozen=True)
class BaseData:
    """The classification problem over the base classes only, with their labelled images."""

    head: LogitHead
    features: Features
    priors: Priors
    pairs: Ints
    intercepts: Intercepts


@dataclass(frozen=True)
class FitData:
    """The input of `Corrector.fit` for one scope and one evidence type."""

    evidence: Evidence
    features: Features  # the labels are indices into the head's classes
    head: LogitHead
    base_count: int  # the number of base classes, which come first in the head
    priors: Priors
    pairs: Ints  # the graph's undirected edges, [P, 2]
    base: BaseData
    mean_from_pool: bool = False  # whether the image prior was computed from unlabelled images
    class_fractions: Floats | None = None  # [C]: the class balance of the unlabelled images, if it is known
    teacher: "Corrector | None" = None  # the result of `Corrector.create_teacher`, fitted

    @property
    def same_mix(self) -> bool:
        """Whether the unlabelled images are the ones that will be classified."""
        return self.evidence == "test-pool"


@dataclass(frozen=True)
class Decision:
    labels: Ints
    logits: Floats  # the source of the labels' scores

    @staticmethod
    def argmax(logits: Floats) -> "Decision":
        return Decision(logits.argmax(axis=1), logits)

    def compute_probabilities(self) -> Floats:
        """Return probabilities [N, C] that peak at `labels`: a flip swaps the probabilities of its two classes."""
        probabilities = softmax(self.logits)
        rows = np.arange(len(self.labels))
        top_classes = self.logits.argmax(axis=1)
        top_probabilities = probabilities[rows, top_classes]
        probabilities[rows, top_classes] = probabilities[rows, self.labels]
        probabilities[rows, self.labels] = top_probabilities
        return probabilities


class Corrector(ABC):
    """The base class of correctors. Subclass it as a dataclass, and register the subclass in `CORRECTORS`.

    The dataclass fields are its parameters, and are part of its cache key. As in scikit-learn, `fit` sets further
    attributes. Those named in `state_attributes` must be arrays or numbers, and are saved in the model directory.
    """

    evidence: ClassVar[tuple[Evidence, ...]]  # a run has one row for each of these types that is available
    version: ClassVar[int] = 1  # increment it when `fit` or `predict` changes, to invalidate cached results
    uses_graph: ClassVar[bool] = False
    state_attributes: ClassVar[tuple[str, ...]] = ("prior",)  # model directories store these names

    ablation: str | None = None  # the name of a variant that is reported separately from the results
    prior: Floats  # set by `fit`: the uncorrected model's bias towards each class, in logits, [C]

    @abstractmethod
    def fit(self, data: FitData) -> Self: ...

    @abstractmethod
    def predict(self, output: ModelOutput) -> Decision:
        """Classify each row of `output`, independently of the other rows in the batch."""

    def select_fit_data(self, available: Mapping[Evidence, FitData]) -> list[FitData]:
        """Return the entries of `available` to fit on, in increasing order of evidence."""
        return [data for data in available.values() if data.evidence in self.evidence]

    def create_ablations(self, *, tuned: bool) -> list[Self]:
        """Return the variants that `--ablations` adds, for a model that is `tuned` or zero-shot."""
        return []

    def create_teacher(self, data: FitData) -> "Corrector | None":
        """Return a corrector to fit on `data` first, whose probabilities serve as pseudo-labels."""
        return None

    def get_cache_inputs(self, data: FitData) -> object:
        """Return the part of `data` that `fit` reads. A smaller part gives more cache hits."""
        return data

    def uses_zero_shot(self) -> bool:
        """Return whether `predict` reads the blended logits, which can require a second forward pass per image."""
        return True

    def get_state(self) -> dict[str, Any]:
        """Return the fitted state that a model directory stores."""
        return {name: getattr(self, name) for name in self.state_attributes}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restore the fitted `state` that `get_state` returned."""
        for name in self.state_attributes:
            setattr(self, name, state[name])

    @property
    def key(self) -> object:
        return type(self).__module__, type(self).__qualname__, self.version, vars(self)


@dataclass(frozen=True)
class FittedCorrector:
    """A fitted corrector with its registered name: one row of a run's table."""

    name: str
    evidence: Evidence
    corrector: Corrector
    skipped: Mapping[str, str]  # the error message of each unreadable image in its evidence, by path
    has_known_balance: bool = False  # whether the class balance of its unlabelled images was known


def get_corrector_class(name: str) -> type[Corrector]:
    return resolve_name(CORRECTORS[name])
