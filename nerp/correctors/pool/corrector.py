"""The pool head as a corrector of a tuned model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from nerp.correctors.base import Corrector, Decision, FitData
from nerp.correctors.pool.correction import Correction
from nerp.correctors.pool.head import fit_head
from nerp.correctors.pool.legacy_corrections import Format1Correction, Format2Correction
from nerp.correctors.pool.samples import Samples
from nerp.correctors.pool.settings import load_settings
from nerp.features import Features
from nerp.logit_head import LogitHead, ModelOutput

AnyCorrection = Correction | Format1Correction | Format2Correction


@dataclass
class Pool(Corrector):
    evidence = ("pool", "novel-val", "test-pool")
    version = 5
    state_attributes = ("prior", "blends", "shrinkage")

    def fit(self, data: FitData) -> Self:
        samples = build_samples(data.head, data.features)
        head = fit_head(samples, data.head.scale, load_settings(), data.class_fractions, same_mix=data.same_mix)
        self.correction: AnyCorrection | None = head.correction
        self.prior = head.prior
        self.blends = data.head.is_blended
        self.shrinkage = head.shrinkage
        self.unrelated = head.unrelated
        self.duplicates = head.duplicates
        self.balance_confidence = head.balance_confidence
        return self

    def predict(self, output: ModelOutput) -> Decision:
        logits = output.logits
        if self.blends:  # shrunk with the head, so that a tiny pool changes nothing
            logits = logits + self.shrinkage * (output.blended - logits)
        return Decision.argmax(self.correction(logits, output.embeddings) if self.correction else logits)

    def get_cache_inputs(self, data: FitData) -> object:
        return data.features, data.head, data.same_mix, data.class_fractions, load_settings()

    def uses_zero_shot(self) -> bool:
        return self.blends

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | (vars(self.correction) if self.correction else {})

    def load_state(self, state: Mapping[str, Any]) -> None:
        correction_type: type[AnyCorrection] = Format2Correction if "most" in state else Correction
        if "trust" in state:
            correction_type = Format1Correction
            state = {**state, "shrinkage": state["trust"]}
        super().load_state(state)
        self.correction = None
        if self.shrinkage:
            self.correction = correction_type(**{field.name: state[field.name] for field in fields(correction_type)})


def build_samples(head: LogitHead, features: Features) -> Samples:
    return Samples.from_arrays(head.compute_embeddings(features), features.labels, head.prototypes, features.trained_on)
