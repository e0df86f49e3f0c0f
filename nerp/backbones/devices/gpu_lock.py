"""Exclusive use of a GPU, across all users and workspaces of a machine.

The lock is a bound address in Linux's abstract socket namespace, on which nothing listens. Unlike a lock file, it needs
no world-writable directory.
"""

import errno
import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.2
IDLE_TIMEOUT_SECONDS = 30.0  # after a shorter idle period, reloading the model would cost more than it frees

_lock_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class GpuLock:
    """Gives one thread at a time the use of a device. With a `gpu_uuid`, it also excludes other processes.

    The inter-process lock persists between uses, so that the model stays loaded. After the idle timeout, the owner
    calls `unload` and releases the lock, which avoids a deadlock if it is waiting for a process that needs the GPU.
    """

    def __init__(self, gpu_uuid: str | None, label: str, unload: Callable[[], None]) -> None:
        self._gpu_uuid = gpu_uuid
        self._label = label
        self._unload = unload
        self._thread_lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._idle_timer = threading.Timer(0, self.release)

    @contextmanager
    def acquire(self, raise_if_interrupted: Callable[[], None]) -> Iterator[None]:
        """Wait for the device, calling `raise_if_interrupted` at each poll."""
        raise_if_interrupted()
        while not self._thread_lock.acquire(timeout=POLL_INTERVAL_SECONDS):
            raise_if_interrupted()
        try:
            self._idle_timer.cancel()
            if self._gpu_uuid and not self._socket:
                self._socket = self._bind_socket(raise_if_interrupted)
            yield
        finally:
            if self._socket:
                self._idle_timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self.release)
                self._idle_timer.daemon = True
                self._idle_timer.start()
            self._thread_lock.release()

    def release(self) -> None:
        with self._thread_lock:
            self._idle_timer.cancel()
            self._unload()
            if self._socket:
                self._socket.close()
                self._socket = None

    def _bind_socket(self, raise_if_interrupted: Callable[[], None]) -> socket.socket:
        lock_socket = socket.socket(socket.AF_UNIX)
        _lock_sockets.add(lock_socket)
        for attempt in count():
            try:
                lock_socket.bind(f"\0nerp/{self._gpu_uuid}/held")  # every release must use the same address
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            if attempt == 0:
                logger.info("Waiting for %s, which another nerp run is using", self._label)
            raise_if_interrupted()
            time.sleep(POLL_INTERVAL_SECONDS)
        return lock_socket


def _close_inherited_sockets() -> None:
    """Prevent a forked child, such as a decoding process, from keeping its parent's lock alive."""
    for lock_socket in list(_lock_sockets):
        lock_socket.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)
