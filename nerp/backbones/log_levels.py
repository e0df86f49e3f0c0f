"""Silence other libraries' loggers for the duration of a call."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_log_warnings(logger_name: str) -> Iterator[None]:
    """Raise the level of the logger `logger_name` to ERROR, and restore it on exit."""
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        if previous_level != logging.ERROR:  # an overlapping call in another thread restores the original level
            logger.setLevel(previous_level)
