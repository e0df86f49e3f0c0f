"""NeRP as a corrector, with the paper's ablations as parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from math import inf
from typing import Any, Literal, Self

import numpy as np

from nerp.correctors.base import BaseData, Corrector, Decision, Evidence, FitData
from nerp.correctors.nerp.calibration import Calibration, CalibrationLimits, select_calibration
from nerp.correctors.nerp.candidates import CalibrationBatch, CandidateFlips, make_pseudo_labels
from nerp.correctors.nerp.edges import compute_prior_gaps
from nerp.correctors.nerp.flip import flip
from nerp.correctors.nerp.paper import calibrate_as_published
from nerp.correctors.nerp.priors import PriorType
from nerp.correctors.pool.corrector import Pool
from nerp.logit_head import ModelOutput
from nerp.utils.arrays import UNLABELLED, Floats, Ints, Mask


@dataclass
class Nerp(Corrector):
    """The NeRP corrector. Model directories store its field names."""

    evidence = ("pool", "novel-val", "test-pool")
    uses_graph = True
    version = 5
    state_attributes = ("prior", "pairs", "tau", "delta", "intercept")

    text_forms: tuple[PriorType, ...] = ("plain",)  # the text prior types that calibration selects from
    image_forms: tuple[PriorType, ...] = ("plain",)
    thresholds: tuple[float, float] | None = None  # fixed τ and δ, which replace calibration
    min_entropy: float | None = None  # the optional gates of `flip`
    max_confidence: float | None = None
    rule: Literal["or", "and"] = "or"
    as_published: bool = False  # whether to calibrate by the paper's procedure
    limits: CalibrationLimits = field(default_factory=CalibrationLimits)
    ablation: str | None = None
    with_intercept: bool = True
    with_evidence_gate: bool = True
    with_graph: bool = True

    def fit(self, data: FitData) -> Self:
        calibration = self._calibrate(data)
        self.calibration = calibration  # for reporting; not stored in the model directory
        self.prior = data.priors.compute_total(calibration.text_prior_type, calibration.image_prior_type)
        self.pairs = np.vstack([data.pairs, calibration.added])
        self.tau = calibration.tau
        self.delta = calibration.delta
        self.intercept = calibration.intercept if self.with_intercept else 0.0
        if not self.with_evidence_gate:
            self.delta = np.where(np.isfinite(self.delta), inf, -inf)  # a disabled edge stays disabled
        if not self.with_graph:
            self.pairs = np.column_stack(np.triu_indices(len(self.prior), k=1))
            self.delta = float(np.median(np.extract(np.isfinite(self.delta), self.delta)))
        return self

    def predict(self, output: ModelOutput) -> Decision:
        options: dict[str, Any] = {"tau": self.tau, "delta": self.delta, "intercept": self.intercept}
        if self.with_evidence_gate:
            options |= {"min_entropy": self.min_entropy, "max_confidence": self.max_confidence, "rule": self.rule}
        return Decision(flip(output.logits, self.prior, self.pairs, **options), output.logits)

    def find_enabled_edges(self) -> Mask:
        """Return a mask of the directed edges along which a flip is possible."""
        has_delta = np.broadcast_to(self.delta, self.pairs.shape).ravel() > -inf
        return has_delta & (compute_prior_gaps(self.prior, self.pairs) >= self.tau - self.intercept)

    def find_added_edges(self) -> Mask:
        """Return a mask of the directed edges that calibration added to the graph."""
        return np.arange(self.pairs.size) >= self.pairs.size - self.calibration.added.size

    def find_blocked_edges(self) -> Mask:
        """Return a mask of the graph's directed edges that the prior gate disables."""
        tau = self.tau if self.calibration.shared_tau is None else self.calibration.shared_tau
        is_gated = np.isfinite(tau) & (compute_prior_gaps(self.prior, self.pairs) < tau - self.intercept)
        return is_gated & ~self.find_enabled_edges() & ~self.find_added_edges()

    def select_fit_data(self, available: Mapping[Evidence, FitData]) -> list[FitData]:
        """Always include a first entry, named after the evidence used by the priors and the base classes' rule."""
        minimal = available.get("base", available["none"])
        if self.thresholds:
            return [replace(minimal, evidence="fixed")]
        if self.as_published:
            return [replace(available["validation"], evidence="novel-val")]
        evidence: Evidence = "none"
        if minimal.mean_from_pool:
            evidence = "pool"
        elif len(minimal.base.features):
            evidence = "base"
        entries = [replace(minimal, evidence=evidence), *super().select_fit_data(available)]
        return list({data.evidence: data for data in entries}.values())

    def create_teacher(self, data: FitData) -> Corrector | None:
        weights = self._compute_sample_weights(data)
        return Pool() if weights is not None and weights[data.features.labels == UNLABELLED].any() else None

    def get_cache_inputs(self, data: FitData) -> object:
        return vars(data) | {"evidence": data.same_mix}

    def uses_zero_shot(self) -> bool:
        return False

    def create_ablations(self, *, tuned: bool) -> list[Self]:
        """Return the paper's ablations. Only a `tuned` model has a residual prior."""
        residual = replace(self, ablation="residual-priors", text_forms=("residual",), image_forms=("residual",))
        return [
            replace(self, ablation="text-prior", image_forms=("none",)),
            replace(self, ablation="image-prior", text_forms=("none",)),
            replace(self, ablation="both-priors", text_forms=("plain",), image_forms=("plain",)),
            *([residual] if tuned else []),
            replace(self, ablation="no-intercept", with_intercept=False),
            replace(self, ablation="no-evidence-gate", with_evidence_gate=False),
            replace(self, ablation="no-graph", with_graph=False),
        ]

    def _calibrate(self, data: FitData) -> Calibration:
        """Run the calibration procedure that the parameters and the images in `data` allow."""
        if self.thresholds:
            tau, delta = self.thresholds
            reason = "The thresholds were given."
            return Calibration(tau, delta, 0.0, self.text_forms[0], self.image_forms[0], reason)
        if self.as_published:
            batches = _iter_batches(data, np.ones(len(data.features)), None)
            flips = CandidateFlips.from_batches(batches, len(data.head), data.pairs)
            priors = {types: data.priors.compute_total(*types) for types in product(self.text_forms, self.image_forms)}
            return calibrate_as_published(flips, priors, data.pairs)
        weights = self._compute_sample_weights(data)
        if weights is not None:
            return self._search_thresholds(data, data.base, weights, data.teacher, transfer=False)
        if len(data.base.features):
            weights = 1.0 * ~data.base.features.trained_on
            return self._search_thresholds(data.base, data.base, weights, None, transfer=True)
        return Calibration()

    def _compute_sample_weights(self, data: FitData) -> Floats | None:
        """Return the weight of each image of `data` in the per-edge search, or None to use one rule for all edges.

        The images must cover both base and novel classes, since flips towards the only classes that have images
        always appear to gain.
        """
        if self.thresholds or self.as_published:
            return None
        labels = data.features.labels
        novel_count = len(data.head) - data.base_count
        is_novel = (labels == UNLABELLED) | (labels >= data.base_count)
        is_base = ~is_novel & ~data.features.trained_on  # the model overfits the tuner's training images
        if data.same_mix:
            return 1.0 * is_novel
        if not novel_count:
            return 1.0 * is_base
        if not is_novel.any() or (data.base_count and not is_base.any()):
            return None
        # A base class gets the same total weight as a novel class, although it has fewer images.
        base_weight = (is_novel.sum() / novel_count) / (is_base.sum() / data.base_count) if data.base_count else 0.0
        return is_novel + base_weight * is_base

    def _search_thresholds(
        self, data: FitData | BaseData, base: BaseData, weights: Floats, teacher: Corrector | None, *, transfer: bool
    ) -> Calibration:
        priors = {
            (text_type, image_type): (
                data.priors.compute_total(text_type, image_type),
                base.intercepts[text_type][image_type],
            )
            for text_type, image_type in product(self.text_forms, self.image_forms)
        }
        return select_calibration(
            lambda: _iter_batches(data, weights, teacher), priors, data.pairs, self.limits, transfer=transfer
        )


def _iter_batches(data: FitData | BaseData, weights: Floats, teacher: Corrector | None) -> Iterator[CalibrationBatch]:
    """Yield the images of `data` with positive `weights`: the labelled ones, then those that `teacher` labels."""
    is_unlabelled = data.features.labels == UNLABELLED
    for mask in (~is_unlabelled, is_unlabelled):
        rows = np.flatnonzero(mask & (weights > 0))
        for batch_slice, output in data.head.iter_batches(data.features.take(rows)):
            batch_rows = rows[batch_slice]
            targets: Ints | Floats = data.features.labels[batch_rows]
            if teacher and targets[0] == UNLABELLED:
                targets = make_pseudo_labels(teacher.predict(output).compute_probabilities(), output.logits)
            yield CalibrationBatch(output.logits, targets, weights[batch_rows])
