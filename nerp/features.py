"""`Features`: the encoded images that `run`, `fit` and `predict` all operate on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nerp.utils.arrays import UNLABELLED, Floats, Ints, Mask, Strings, make_row_slices
from nerp.utils.hashing import fingerprint


@dataclass(frozen=True)
class Features:
    """The features of N images. They are the `rows` of larger arrays, so that `take` copies no feature."""

    tuned: Floats  # from the tuned image tower
    frozen: Floats  # from the pretrained image tower; the same array unless tuning changed that tower
    logits: Floats | None  # CoCoOp's logits, which cannot be computed from features alone
    rows: Ints
    labels: Ints  # [N]; `UNLABELLED` for an image without a label, and for every test image
    trained_on: Mask  # [N]: whether the tuner was trained on the image
    digests: Strings | None = None  # [N]: the hash of each file; None if the feature cache was bypassed
    encoder_key: str = ""  # a hash of everything else that the arrays depend on
    skipped: Mapping[str, str] = field(default_factory=dict)  # the reason for each unreadable path

    @staticmethod
    def from_arrays(
        tuned: Floats, frozen: Floats, logits: Floats | None, digests: Sequence[str] | None, encoder_key: str
    ) -> "Features":
        """Wrap all rows of `tuned`, `frozen` and `logits` as unlabelled images."""
        image_count = len(tuned)
        return Features(
            tuned=tuned,
            frozen=frozen,
            logits=logits,
            rows=np.arange(image_count),
            labels=np.full(image_count, UNLABELLED),
            trained_on=np.zeros(image_count, bool),
            digests=None if digests is None else np.array(digests, dtype=object),
            encoder_key=encoder_key,
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def hashes(self) -> Strings:
        """`digests`, for callers that require them."""
        assert self.digests is not None, "these features bypassed the feature cache, so they have no digests"
        return self.digests

    @cached_property
    def key(self) -> str:
        digests = [fingerprint(self.hashes[rows]) for rows in make_row_slices(len(self), 64)]
        return fingerprint(self.encoder_key, digests, self.labels, self.trained_on)

    def take(self, rows: Ints | Mask | slice) -> "Features":
        return replace(
            self,
            rows=self.rows[rows],
            labels=self.labels[rows],
            trained_on=self.trained_on[rows],
            digests=None if self.digests is None else self.digests[rows],
        )

    def gather(self, array: Floats) -> Floats:
        """Select these images' rows of `array` (`tuned`, `frozen` or `logits`), as a view if they are consecutive."""
        is_consecutive = len(self) and (np.diff(self.rows) == 1).all()
        return array[self.rows[0] : self.rows[-1] + 1] if is_consecutive else array[self.rows]

    def deduplicate(self) -> "Features":
        """Keep one image for each digest, sorted by digest so that file names and their order have no effect."""
        return self.take(self.find_unique_rows())

    def find_unique_rows(self) -> Ints:
        return np.unique(self.hashes, return_index=True)[1]

    def isin(self, others: "Features") -> Mask:
        """Return whether the digest of each image occurs in `others`."""
        other_digests = set(others.hashes)
        return np.array([digest in other_digests for digest in self.hashes], dtype=bool)

    @staticmethod
    def concatenate(parts: Sequence["Features"]) -> "Features":
        """Concatenate `parts`, which must have the same `encoder_key`."""
        skipped = {path: reason for part in parts for path, reason in part.skipped.items()}
        nonempty_parts = [part for part in parts if len(part)] or parts[:1]
        first = nonempty_parts[0]
        if len(nonempty_parts) == 1:
            return replace(first, skipped=skipped)

        def gather_all(name: str) -> Floats:
            return np.concatenate([part.gather(getattr(part, name)) for part in nonempty_parts])

        tuned = gather_all("tuned")
        return Features(
            tuned=tuned,
            frozen=tuned if first.frozen is first.tuned else gather_all("frozen"),
            logits=None if first.logits is None else gather_all("logits"),
            rows=np.arange(len(tuned)),
            labels=np.concatenate([part.labels for part in nonempty_parts]),
            trained_on=np.concatenate([part.trained_on for part in nonempty_parts]),
            digests=np.concatenate([part.hashes for part in nonempty_parts]),
            encoder_key=first.encoder_key,
            skipped=skipped,
        )
