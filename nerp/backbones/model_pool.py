"""The backbones that are loaded on each device, and the locks that give one thread at a time the use of a device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from nerp.backbones.devices.gpu_lock import GpuLock
from nerp.backbones.devices.selection import get_gpu_uuid
from nerp.backbones.spec import Backbone
from nerp.config.options import Precision

if TYPE_CHECKING:  # torch is imported only when a backbone is loaded
    from nerp.backbones.model import Clip

MAX_LOADED_MODELS = 2  # a fine-tuned backbone and its pretrained original


class DeviceModels:
    """A least-recently-used cache of the backbones that are loaded on one device."""

    def __init__(self, device: str, precision: Precision, *, load_text_tower: bool) -> None:
        self._device = device
        self._precision = precision
        self._load_text_tower = load_text_tower
        self._models: dict[str, Clip] = {}

    def is_loaded(self, backbone: Backbone) -> bool:
        return backbone.key in self._models

    def get_or_load(self, backbone: Backbone) -> "Clip":
        import torch

        from nerp.backbones.model import DTYPES, load_clip

        clip = self._models.pop(backbone.key, None)
        if clip is None:
            device = torch.device(self._device)
            clip = load_clip(backbone, device, DTYPES[self._precision], text=self._load_text_tower)
        self._models[backbone.key] = clip
        if len(self._models) > MAX_LOADED_MODELS:
            del self._models[next(iter(self._models))]
        return clip

    def unload_all(self) -> None:
        self._models.clear()
        if self._device != "cpu":
            from nerp.backbones.devices import cuda

            cuda.release_memory()


class ModelPool:
    def __init__(self, devices: Sequence[str], precision: Precision, *, lock_gpus: bool, load_text_tower: bool) -> None:
        """Create an empty pool. With `lock_gpus`, a GPU is also locked against the pools of other processes."""
        self._models = {device: DeviceModels(device, precision, load_text_tower=load_text_tower) for device in devices}
        self._locks = {
            device: GpuLock(get_gpu_uuid(device) if lock_gpus else None, device, models.unload_all)
            for device, models in self._models.items()
        }

    @contextmanager
    def lock_device(self, device: str, raise_if_interrupted: Callable[[], None]) -> Iterator[DeviceModels]:
        """Yield the models on `device`, with exclusive use of it. Acquire no other lock inside."""
        from nerp.backbones.dataloader import use_all_cores  # it imports torch

        with self._locks[device].acquire(raise_if_interrupted), use_all_cores():
            yield self._models[device]

    @contextmanager
    def lock_all_gpus(self, raise_if_interrupted: Callable[[], None]) -> Iterator[None]:
        """Lock every visible GPU and unload its models, for another program that needs the memory."""
        from nerp.backbones.devices import cuda

        # All processes lock in the same order, which prevents a deadlock.
        devices = sorted(cuda.list_visible_devices(), key=lambda device: get_gpu_uuid(device) or "")
        with ExitStack() as locks:
            for device in devices:
                lock = self._locks.get(device) or GpuLock(get_gpu_uuid(device), device, lambda: None)
                locks.callback(lock.release)
                lock.release()  # which unloads this pool's models
                locks.enter_context(lock.acquire(raise_if_interrupted))
            yield

    def close(self) -> None:
        """Unload all models and release the devices. Otherwise a GPU is released after an idle timeout."""
        for lock in self._locks.values():
            lock.release()
