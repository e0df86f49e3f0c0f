"""Pillow's process-wide settings, which are overridden only while an image is being read."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import Image

MAX_PIXELS = 200_000_000  # by default, Pillow warns from 89 megapixels and raises from 179
# glibc returns blocks of this size to the system. It retains blocks of Pillow's default size, for each thread.
BLOCK_BYTES = 64 << 20

_allocator: Any = Image.core  # type: ignore[attr-defined]


@dataclass
class _Override:
    """The state that all reading threads share. The first saves the caller's settings, and the last restores them."""

    lock: threading.Lock
    reader_count: int = 0
    saved_max_pixels: int | None = None
    saved_block_bytes: int = 0

    def apply_settings(self) -> None:
        self.saved_max_pixels = Image.MAX_IMAGE_PIXELS
        self.saved_block_bytes = _allocator.get_block_size()
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
        _allocator.set_block_size(BLOCK_BYTES)

    def restore_settings(self) -> None:
        Image.MAX_IMAGE_PIXELS = self.saved_max_pixels
        _allocator.set_block_size(self.saved_block_bytes)

    def reset_after_fork(self) -> None:
        """Drop the parent's readers and lock, since their threads do not exist in the child."""
        self.lock = threading.Lock()
        if self.reader_count:
            self.reader_count = 0
            self.restore_settings()


_override = _Override(threading.Lock())
os.register_at_fork(after_in_child=_override.reset_after_fork)


@contextmanager
def override_pillow_settings() -> Iterator[None]:
    """Raise Pillow's pixel limit to `MAX_PIXELS` and its block size to `BLOCK_BYTES`. Pillow has no per-call option."""
    with _override.lock:
        if _override.reader_count == 0:
            _override.apply_settings()
        _override.reader_count += 1
    try:
        yield
    finally:
        with _override.lock:
            _override.reader_count -= 1
            if _override.reader_count == 0:
                _override.restore_settings()
