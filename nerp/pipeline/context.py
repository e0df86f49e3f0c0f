"""`RunContext`: the workspace, devices, loaded models and progress that the tasks of a run share."""

import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from nerp.backbones.devices.selection import resolve_devices, select_precision
from nerp.backbones.model_pool import ModelPool
from nerp.backbones.spec import Backbone
from nerp.config.options import EncoderOptions
from nerp.images.decode import READER_ID
from nerp.pipeline.cache_keys import CacheKey
from nerp.pipeline.progress import show_progress_bar
from nerp.store.vectors import VectorStore
from nerp.store.workspace import Workspace
from nerp.utils.hashing import fingerprint

if TYPE_CHECKING:  # it imports torch, which cached features do not need
    from nerp.backbones.model import Clip


class RunContext:
    """Connects a `Workspace` and a `ModelPool`, and has the device and the work counts of one job."""

    def __init__(
        self,
        options: EncoderOptions,
        worker_name: str = "",
        *,
        lock_gpus: bool = True,
        load_text_tower: bool = True,
        show_progress: bool = True,
    ) -> None:
        """Open the workspace of `options`.

        A process that only shares another's cache, such as a cluster's worker or a classifier, has a `worker_name`.
        It neither locks the cache against pruning nor removes stale temporaries.
        """
        self.devices = resolve_devices(options.device)
        self.device = self.devices[0]
        self.precision = select_precision(options.precision, self.device)
        self.workspace = Workspace(options.workspace)
        self._models = ModelPool(self.devices, self.precision, lock_gpus=lock_gpus, load_text_tower=load_text_tower)
        self.work_counts: Counter[str] = Counter()  # the items that were computed instead of read from a cache
        self._show_progress = show_progress
        self._worker_name = worker_name
        self._stores: dict[tuple[str, str], VectorStore] = {}
        self._unlock_cache: Callable[[], object] | None = None
        if not worker_name:
            self._unlock_cache = self.workspace.lock_cache()
            self.workspace.remove_stale_temporaries()

    @property
    def stop_event(self) -> threading.Event:
        return self.workspace.stop_event

    def close(self) -> None:
        """Release the devices and the cache lock."""
        self._models.close()
        if self._unlock_cache:
            self._unlock_cache()

    def copy_for_job(self, job_index: int) -> "RunContext":
        """Return a copy with its own work counts, on the device that `job_index` selects round-robin."""
        context = copy.copy(self)
        context.device = self.devices[job_index % len(self.devices)]
        context.work_counts = Counter()
        return context

    def get_store(self, key: CacheKey) -> VectorStore:
        """Return the store of the vectors that are computed under `key`. It is reused, since it keeps an index."""
        namespace = fingerprint(*key)
        store = VectorStore(self.workspace, namespace, f"{self._worker_name}/{self.device}", READER_ID)
        return self._stores.setdefault((namespace, self.device), store)

    @contextmanager
    def acquire_model(self, backbone: Backbone) -> Iterator["Clip"]:
        """Yield the loaded `backbone`, with exclusive use of the device. Acquire no other lock inside."""
        with self._models.lock_device(self.device, self.workspace.raise_if_interrupted) as models:
            if not models.is_loaded(backbone):
                self.count_work("models loaded")
            yield models.get_or_load(backbone)

    def lock_all_gpus(self) -> AbstractContextManager[None]:
        return self._models.lock_all_gpus(self.workspace.raise_if_interrupted)

    def count_work(self, kind: str) -> None:
        self.work_counts[kind] += 1

    def track_progress[T](self, items: Iterable[T], label: str, total: int, kind: str, start: int = 0) -> Iterator[T]:
        """Yield `items` under a progress bar, count each as work of `kind`, and raise if the run is interrupted."""
        if self._show_progress:
            items = show_progress_bar(items, label, total, start)
        for item in items:
            self.count_work(kind)
            yield item
            self.workspace.raise_if_interrupted()
