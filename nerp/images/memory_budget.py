"""A limit on the total memory of all image decoders, which makes large images decode sequentially."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

LIMIT_BYTES = 2 << 30
UNIT_BYTES = 2 << 20  # a smaller reservation never blocks


class MemoryBudget:
    def __init__(self, context: Any = threading) -> None:
        """Create a budget for threads, or for processes if `context` is a `multiprocessing` context."""
        self.reservation_lock = context.Lock()
        self.free_units = context.Semaphore(LIMIT_BYTES // UNIT_BYTES)


_budget = MemoryBudget()


def set_budget(budget: MemoryBudget) -> None:
    global _budget
    _budget = budget


@contextmanager
def reserve_memory(byte_count: int) -> Iterator[None]:
    """Block until `byte_count` bytes are free, and reserve them until the context exits."""
    budget = _budget
    unit_count = min(byte_count, LIMIT_BYTES) // UNIT_BYTES
    with ExitStack() as reservation:
        if unit_count:
            with budget.reservation_lock:  # two partial reservations could deadlock
                for _ in range(unit_count):
                    reservation.enter_context(budget.free_units)
        yield


# The threads that reserved memory in the parent do not exist in a forked child.
os.register_at_fork(after_in_child=lambda: set_budget(MemoryBudget()))
