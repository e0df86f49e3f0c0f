"""Blend: average the tuned model's logits with zero-shot CLIP's."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nerp.correctors.base import Corrector, Decision, FitData
from nerp.logit_head import ModelOutput
from nerp.utils.arrays import rerank_columns


@dataclass
class Blend(Corrector):
    evidence = ("none", "base")
    version = 2
    state_attributes = ("prior", "seen")

    bias_share: float = 0.25
    """The fraction of a novel class's mean logit on base images that counts as bias, not as true similarity."""

    def fit(self, data: FitData) -> Self:
        self.prior = np.zeros(len(data.head), np.float32)
        self.seen = 0  # the number of leading classes that are treated as base classes
        if data.evidence == "base":
            self.seen = data.base_count
            if data.head.is_blended and self.seen < len(data.head):  # a zero-shot model gains nothing on average
                novel_logits = data.head.mean_logits(data.base.features, blended=True)[self.seen :]
                self.prior[self.seen :] = self.bias_share * (novel_logits - novel_logits.mean())
        return self

    def predict(self, output: ModelOutput) -> Decision:
        # The blended logits decide between base and novel, since the tuned model is biased towards base classes.
        # The tuned logits rank the base classes, on which tuning improves accuracy.
        logits = output.blended.copy()
        base_columns = slice(self.seen)
        novel_columns = slice(self.seen, None)
        rerank_columns(logits, base_columns, output.logits[:, base_columns])
        rerank_columns(logits, novel_columns, logits[:, novel_columns] - self.prior[novel_columns])
        return Decision.argmax(logits)
