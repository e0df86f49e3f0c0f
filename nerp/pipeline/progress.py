"""Progress bars on standard error."""

import sys
from collections.abc import Iterable

from tqdm import tqdm


def get_refresh_seconds() -> float:
    """Return the interval between updates of a progress bar, which is long if standard error is a log."""
    return 0.1 if sys.stderr.isatty() else 30


def show_progress_bar[T](items: Iterable[T], label: str, total: int, start: int) -> Iterable[T]:
    """Iterate over `items` under a bar that shows `label`, and runs from `start` to `total`."""
    interval = get_refresh_seconds()
    return tqdm(items, desc=label, total=total, initial=start, unit="", mininterval=interval, delay=1, miniters=1)
