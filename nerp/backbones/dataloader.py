"""Decode and batch image files in the background while the model runs."""

import gc
import logging
import math
import mmap
import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby, islice, starmap
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from nerp.backbones.devices import cpu
from nerp.backbones.devices.cuda import AdaptiveBatcher
from nerp.images import memory_budget
from nerp.images.decode import Preprocess, View, decode_image, read_and_apply, transform_image
from nerp.images.tensor_resize import transform_with_torch
from nerp.utils.arrays import Pixels, split_into_batches
from nerp.utils.unreadable import Unreadable

logger = logging.getLogger(__name__)

Errors = Sequence[Unreadable | None]  # one entry for each view, which is None if it is readable
Batch = tuple[Tensor, Errors]  # the tensor has the pixels or features of the readable views

CORE_COUNT = min(torch.get_num_threads(), cpu.count_available_cores())  # torch ignores a container's quota
MAX_DECODING_THREADS = 4  # more only contend for the GIL
DECODING_BATCH_SIZE = 16
CPU_BATCH_SIZE = 2  # with more, activations exceed the block size that the allocator reuses
CUDA_BATCH_SIZE = 64
BATCHES_PER_SYNC = 16  # the GPU idles each time that its results are fetched
VIEWS_PER_PROCESS = 256  # fewer do not amortize the start of a process

_fork_lock = threading.Lock()  # filelock rejects a fork while another thread is forking


@contextmanager
def use_all_cores() -> Iterator[None]:
    """Set torch's thread count to `CORE_COUNT`, and restore the caller's count afterwards.

    Both are necessary because the single-threaded workers of `encode_batches` lower the default for new threads.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(CORE_COUNT)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def decode_views(views: Sequence[View], preprocess: Preprocess) -> Iterator[Pixels | Unreadable]:
    """Yield the pixels of each of `views`, in order."""

    def decode_batch(batch: Sequence[View]) -> list[Pixels | Unreadable]:
        return [decode_image(source, preprocess, augmentation) for source, augmentation in batch]

    batches = split_into_batches(views, DECODING_BATCH_SIZE)
    return chain.from_iterable(_prefetch(decode_batch, batches, _count_decoding_threads()))


def read_images(paths: Sequence[str]) -> Iterator[Image.Image | Unreadable]:
    """Yield each of `paths` at full size, in order, as a source whose views equal those of the file."""
    return _prefetch(partial(read_and_apply, transform=_strip_metadata), paths, _count_decoding_threads())


def load_batches(views: Sequence[View], preprocess: Preprocess, device: torch.device) -> Iterable[Batch]:
    """Yield the pixels of `views` in batches, to be sent to `device`."""
    if device.type == "cpu":
        load = partial(_load_batch, transform_image, preprocess)
        return _prefetch(load, split_into_batches(views, DECODING_BATCH_SIZE), _count_decoding_threads())
    return _load_gpu_batches(views, preprocess)


def encode_batches(
    tower: Callable[[Tensor], Tensor], views: Sequence[View], preprocess: Preprocess, device: torch.device
) -> Iterator[Batch]:
    """Run `tower` on `views`, and yield the features of each batch, in order and on the CPU."""
    run_tower = AdaptiveBatcher(lambda pixels: tower(pixels.to(device, non_blocking=True)))

    def encode_batch(batch: Batch) -> Batch:
        pixels, errors = batch
        features = run_tower(pixels) if len(pixels) else torch.empty(0)
        return features, errors

    def load_and_encode(batch: Sequence[View]) -> Batch:
        return encode_batch(_load_batch(transform_image, preprocess, batch))

    if device.type == "cpu":
        # One small batch per core is faster than one batch over all cores: no core waits for another, or for decoding.
        batches = split_into_batches(views, CPU_BATCH_SIZE)
        yield from _prefetch(_make_single_threaded(load_and_encode), batches, CORE_COUNT)
        return

    queued = map(encode_batch, load_batches(views, preprocess, device))
    while group := list(islice(queued, BATCHES_PER_SYNC)):
        yield from ((features.cpu(), errors) for features, errors in group)


def _load_gpu_batches(views: Sequence[View], preprocess: Preprocess) -> Iterable[Batch]:
    """Decode `views` in processes where possible, since threads are too slow to saturate a GPU."""
    load = partial(_load_batch, transform_with_torch, preprocess)
    process_count = min(cpu.count_decoding_cores(), len(views) // VIEWS_PER_PROCESS)
    can_fork = not multiprocessing.current_process().daemon
    if process_count > MAX_DECODING_THREADS and can_fork:
        try:
            return _load_in_processes(load, views, preprocess, process_count)
        except OSError as error:  # their queues need some space in /dev/shm
            logger.warning("Cannot start decoding processes, so slower threads are used: %s", error)
    batches = split_into_batches(views, CUDA_BATCH_SIZE)
    return _prefetch(_make_single_threaded(load), batches, _count_decoding_threads())


def _load_in_processes(
    load: Callable[[Sequence[View]], Batch], views: Sequence[View], preprocess: Preprocess, process_count: int
) -> Iterator[Batch]:
    """Call `load` in forked processes, which return pixels through a ring of buffers that does not use /dev/shm."""
    # Each process has one batch that is being read, and two that are prefetched.
    shape = (3 * process_count, CUDA_BATCH_SIZE, *preprocess.size[::-1], 3)
    buffers = np.frombuffer(mmap.mmap(-1, math.prod(shape)), np.uint8).reshape(shape)

    def fill_buffer(indexed_batch: Any) -> tuple[int, Errors]:
        batch_index, batch = indexed_batch
        buffer_index = batch_index % len(buffers)
        pixels, errors = load(batch)
        buffers[buffer_index, : len(pixels)] = pixels.numpy()
        return buffer_index, errors

    def read_buffer(buffer_index: int, errors: Errors) -> Batch:
        pixels = torch.empty(errors.count(None), *shape[2:], dtype=torch.uint8, pin_memory=torch.cuda.is_available())
        pixels.numpy()[:] = buffers[buffer_index, : len(pixels)]  # torch's copy would wait for all the busy cores
        return pixels, errors

    # Python's default, a fork server, would share no buffers, and would rerun a script that has no main guard.
    fork_context = multiprocessing.get_context("fork")
    budget = memory_budget.MemoryBudget(fork_context)
    indexed_batches: Any = list(enumerate(split_into_batches(views, CUDA_BATCH_SIZE)))
    loader = DataLoader(
        indexed_batches,
        batch_size=None,
        num_workers=process_count,
        prefetch_factor=2,
        collate_fn=fill_buffer,
        worker_init_fn=lambda _: _initialize_process(budget),
        multiprocessing_context=fork_context,
    )
    with _fork_lock:
        return starmap(read_buffer, iter(loader))


def _initialize_process(budget: memory_budget.MemoryBudget) -> None:
    gc.freeze()  # a forked process crashes if it collects one of its parent's CUDA objects
    memory_budget.set_budget(budget)


def _strip_metadata(image: Image.Image) -> Image.Image:
    """Copy the pixels of `image` without its EXIF orientation, which has already been applied."""
    copy = image.copy()
    copy.info.clear()
    return copy


def _count_decoding_threads() -> int:
    return min(cpu.count_decoding_cores(), MAX_DECODING_THREADS)


def _load_batch(transform: Callable[..., Pixels], preprocess: Preprocess, views: Sequence[View]) -> Batch:
    pixels = np.empty((len(views), *preprocess.size[::-1], 3), dtype=np.uint8)
    errors: list[Unreadable | None] = []
    readable_count = 0
    for result in _transform_views(transform, preprocess, views):
        if isinstance(result, Unreadable):
            errors.append(result)
        else:
            errors.append(None)
            pixels[readable_count] = result
            readable_count += 1
    return torch.from_numpy(pixels[:readable_count]), errors


def _transform_views(
    transform: Callable[..., Pixels], preprocess: Preprocess, views: Sequence[View]
) -> Iterator[Pixels | Unreadable]:
    """Yield the pixels of each of `views`. Adjacent views of the same source object share one decoding."""

    def transform_group(group: list[View], image: Image.Image) -> list[Pixels]:
        return [transform(image, preprocess, augmentation) for _, augmentation in group]

    for _, adjacent_views in groupby(views, key=lambda view: id(view[0])):
        group = list(adjacent_views)
        results = read_and_apply(group[0][0], partial(transform_group, group))
        yield from [results] * len(group) if isinstance(results, Unreadable) else results


def _make_single_threaded[T, U](function: Callable[[T], U]) -> Callable[[T], U]:
    def call_single_threaded(item: T) -> U:
        torch.set_num_threads(1)
        return function(item)

    return call_single_threaded


def _prefetch[T, U](function: Callable[[T], U], items: Iterable[T], thread_count: int) -> Iterator[U]:
    """Map `function` over `items` in threads, which stay a bounded number of items ahead of the consumer."""
    pending: deque[Future[U]] = deque()
    executor = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
