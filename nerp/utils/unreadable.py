"""`Unreadable`: the result that replaces the digest, pixels or feature of a file that cannot be read."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nerp.utils.arrays import Floats


@dataclass(frozen=True)
class Unreadable:
    reason: str
    is_transient: bool = False
    """Whether the file failed to open. Unlike a decoding error, that is independent of its content and never cached."""

    def __str__(self) -> str:
        return self.reason


type Row = Floats | Unreadable
type UnreadableByIndex = dict[int, Unreadable]


def stack_rows(rows: Iterable[Row]) -> tuple[Floats, UnreadableByIndex]:
    """Split `rows` into an array of the vectors, and the unreadable rows by index."""
    vectors = []
    unreadable = {}
    for index, row in enumerate(rows):
        if isinstance(row, Unreadable):
            unreadable[index] = row
        else:
            vectors.append(row)
    return np.array(vectors, np.float32), unreadable
