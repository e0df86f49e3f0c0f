"""One image in a review."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReviewItem:
    path: str  # the display path, which is also written to manifests
    file: str  # the file that contains the image
    label: str | None  # the current label, a probable error; None for a pool image
    suggestion: str
    probability: float  # of the suggestion
    reason: str
    alternatives: tuple[str, ...]  # the next most probable classes
