"""No correction: the baseline that the other correctors are compared with."""

from dataclasses import dataclass
from typing import Self

from nerp.correctors.base import Corrector, Decision, FitData
from nerp.logit_head import ModelOutput


@dataclass
class Uncorrected(Corrector):
    evidence = ("none",)

    def fit(self, data: FitData) -> Self:
        self.prior = data.priors.compute_total()  # for reporting only
        return self

    def predict(self, output: ModelOutput) -> Decision:
        return Decision.argmax(output.logits)

    def uses_zero_shot(self) -> bool:
        return False
