"""The order and size of batches, and the processes that decode for a GPU."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.process import BaseProcess
from unittest.mock import Mock

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nerp.backbones import dataloader
from nerp.backbones.devices import cpu
from nerp.backbones.model import build_clip
from nerp.errors import NerpError
from nerp.images import memory_budget
from nerp.images.decode import Augmentation, Preprocess, decode_image, transform_image
from nerp.images.tensor_resize import transform_with_torch
from nerp.utils.unreadable import Unreadable
from support import fakes, images

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")

PREPROCESS = Preprocess((32, 32))
CPU = torch.device("cpu")
CUDA = torch.device("cuda")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def build_tiny_clip(device):
    torch.manual_seed(0)
    model = open_clip.CLIP(**fakes.TINY_CONFIG).to(device)
    return build_clip(model, open_clip.tokenize, PREPROCESS, torch.float32, plain=True)


def concatenate_batches(batches):
    tensors, errors_by_batch = zip(*batches, strict=True)
    return torch.cat(tensors), [error for errors in errors_by_batch for error in errors]


def assert_decoded(batches, views):
    pixels, errors = concatenate_batches(batches)
    expected = [decode_image(path, PREPROCESS, augmentation) for path, augmentation in views]
    assert errors == [result if isinstance(result, Unreadable) else None for result in expected]
    expected_pixels = [result for result in expected if not isinstance(result, Unreadable)]
    np.testing.assert_allclose(pixels.int(), expected_pixels, rtol=0, atol=1)


@pytest.fixture(scope="module")
def clip():
    return build_tiny_clip(CPU)


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """Return every image variant, interleaved with every type of unreadable file."""
    directory = tmp_path_factory.mktemp("views")
    variants = images.create_image_variants(directory)
    unreadable = images.create_unreadable_images(directory)
    paths = sorted([*variants, *unreadable, str(directory / "valid.jpg")])
    return [(path, None) for path in paths] + [(str(directory / "valid.png"), Augmentation("a", 0.08))]


@pytest.fixture
def use_two_processes(monkeypatch):
    monkeypatch.setattr(dataloader, "VIEWS_PER_PROCESS", 1)
    monkeypatch.setattr(dataloader, "CUDA_BATCH_SIZE", 3)
    monkeypatch.setattr(dataloader, "MAX_DECODING_THREADS", 1)
    monkeypatch.setattr(dataloader, "CORE_COUNT", 1)
    monkeypatch.setattr(cpu, "count_decoding_cores", lambda: 2)


@settings(max_examples=8)
@given(batch_size=st.integers(1, 40), random=st.randoms(use_true_random=True))
def test_fp32_labels_are_independent_of_batch_size_and_order(clip, views, batch_size, random):
    def compute_logits(views, batch_size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dataloader, "CPU_BATCH_SIZE", batch_size)
            features, errors = concatenate_batches(dataloader.encode_batches(clip.vision, views, PREPROCESS, CPU))
        logits = clip.logit_scale * features @ clip.encode_classes(fakes.CLASSES, ["a {}."]).T
        readable = [view for view, error in zip(views, errors, strict=True) if error is None]
        return dict(zip(readable, logits, strict=True))

    expected = compute_logits(views, len(views))
    actual = compute_logits(random.sample(views, len(views)), batch_size)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert all(actual[view].argmax() == logits.argmax() for view, logits in expected.items())


@pytest.mark.parametrize("size", [(32, 32), (20, 23), (97, 41), (45, 130), (33, 32), (1500, 1100), (3, 9000)])
def test_torch_transform_matches_pillow(size):
    image = Image.fromarray(np.random.default_rng(0).integers(64, 192, size=(size[1], size[0], 3), dtype=np.uint8))
    actual = transform_with_torch(image, PREPROCESS, None).astype(int)
    difference = np.abs(actual - transform_image(image, PREPROCESS, None))
    assert difference.max() <= 2
    assert difference.mean() < 0.4


@pytest.mark.parametrize("size", [(20, 23), (97, 41), (45, 130), (1500, 1100)])
def test_torch_transform_squashes_like_pillow(monkeypatch, size):
    preprocess = Preprocess((32, 24), resize_mode="squash")
    image = Image.fromarray(np.random.default_rng(0).integers(64, 192, size=(size[1], size[0], 3), dtype=np.uint8))
    expected = transform_image(image, preprocess, None)
    monkeypatch.delattr(Image.Image, "resize")  # proves that it does not fall back to Pillow
    assert np.abs(transform_with_torch(image, preprocess, None).astype(int) - expected).max() <= 2


def test_adjacent_views_share_one_decoding(tmp_path, on_decode):
    path = str(fakes.draw_image(tmp_path / "image.png"))
    crops = [(path, Augmentation(str(index), 0.5)) for index in range(3)]
    decoded_paths = []
    on_decode(decoded_paths.append)
    batches = list(dataloader.load_batches(crops, PREPROCESS, CPU))
    assert decoded_paths == [path]
    assert_decoded(batches, crops)


@pytest.mark.parametrize(("views_per_process", "process_count"), [(1, 2), (1000, 0)], ids=["processes", "threads"])
def test_gpu_batches_match_decoded_images(views, use_two_processes, monkeypatch, views_per_process, process_count):
    monkeypatch.setattr(dataloader, "VIEWS_PER_PROCESS", views_per_process)
    existing_children = set(multiprocessing.active_children())
    batches = dataloader.load_batches(views, PREPROCESS, CUDA)
    assert len(set(multiprocessing.active_children()) - existing_children) == process_count
    assert_decoded(batches, views)


@pytest.mark.parametrize(
    ("quota", "process_count", "expected"), [("max", 1, 64), ("max", 4, 16), ("1150000", 2, 6), ("50000", 4, 1)]
)
def test_decoding_cores_follow_affinity_quota_and_process_count(monkeypatch, tmp_path, quota, process_count, expected):
    monkeypatch.setattr(cpu, "get_cpu_affinity", lambda: frozenset(range(64)))
    monkeypatch.setattr(cpu, "CPU_QUOTA_PATH", tmp_path / "cpu.max")
    monkeypatch.setattr(cpu, "_decoding_process_count", 1)  # so that it is restored
    cpu.CPU_QUOTA_PATH.write_text(f"{quota} 100000\n")
    cpu.set_decoding_process_count(process_count)
    assert cpu.count_decoding_cores() == expected


def test_batches_do_not_use_shared_memory(views, use_two_processes, monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", Mock(side_effect=RuntimeError("No space left")))
    monkeypatch.setattr(dataloader, "DataLoader", partial(dataloader.DataLoader, timeout=60))
    assert_decoded(dataloader.load_batches(views, PREPROCESS, CUDA), views)


def test_decoding_falls_back_to_threads_without_shared_memory(views, use_two_processes, monkeypatch, caplog):
    failing_lock = Mock(side_effect=OSError(28, "No space left on device"))
    monkeypatch.setattr(multiprocessing.get_context("fork"), "Lock", failing_lock)
    assert_decoded(dataloader.load_batches(views, PREPROCESS, CUDA), views)
    assert "No space left" in caplog.text


def test_devices_never_fork_concurrently(views, use_two_processes, monkeypatch):
    forking = []
    concurrent_fork_counts = []

    def start_slowly(process, start=BaseProcess.start):
        concurrent_fork_counts.append(len(forking))
        forking.append(process)
        time.sleep(0.1)
        start(process)
        forking.remove(process)

    monkeypatch.setattr(BaseProcess, "start", start_slowly)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda _: assert_decoded(dataloader.load_batches(views, PREPROCESS, CUDA), views), range(2)))
    assert concurrent_fork_counts == [0] * 4


def test_decoding_processes_share_memory_budget(use_two_processes):
    def reserve_whole_budget(views):
        with memory_budget.reserve_memory(memory_budget.LIMIT_BYTES):
            start = time.monotonic()
            time.sleep(0.3)
            return torch.empty(0, 32, 32, 3), [(start, time.monotonic(), os.getpid())]

    _, intervals = concatenate_batches(dataloader._load_in_processes(reserve_whole_budget, range(6), PREPROCESS, 2))
    starts, ends, process_ids = zip(*intervals, strict=True)
    assert len(set(process_ids)) == 2
    assert max(starts) >= min(ends)


def test_buffer_is_not_overwritten_before_slow_reader(use_two_processes):
    def load_constant_images(values):
        return torch.tensor(values)[:, None, None, None].expand(-1, 32, 32, 3), [None] * len(values)

    batches = []
    for batch in dataloader._load_in_processes(load_constant_images, range(100), PREPROCESS, 2):
        time.sleep(0.02)
        batches.append(batch)
    pixels, _ = concatenate_batches(batches)
    assert pixels.flatten(1).unique(dim=1).flatten().tolist() == list(range(100))


def test_daemon_process_decodes_in_threads(views, use_two_processes, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert_decoded(dataloader.load_batches(views, PREPROCESS, CUDA), views)


def test_out_of_memory_halves_batch_size(views, monkeypatch):
    monkeypatch.setattr(dataloader, "CPU_BATCH_SIZE", 16)
    monkeypatch.setattr(dataloader, "CORE_COUNT", 1)
    rejected_sizes = []

    def encode_with_limit(max_batch_size):
        def run_tower(pixels):
            if len(pixels) > max_batch_size:
                rejected_sizes.append(len(pixels))
                raise torch.OutOfMemoryError
            return pixels

        return dataloader.encode_batches(run_tower, views, PREPROCESS, CPU)

    assert_decoded(encode_with_limit(3), views)
    assert rejected_sizes == [rejected_sizes[0], rejected_sizes[0] // 2]
    with pytest.raises(NerpError, match="one image"):
        list(encode_with_limit(0))


@needs_cuda
def test_gpu_features_and_errors_match_cpu(clip, views):
    gpu_tower = build_tiny_clip(CUDA).vision
    features, errors = concatenate_batches(dataloader.encode_batches(gpu_tower, views * 60, PREPROCESS, CUDA))
    cpu_features, cpu_errors = concatenate_batches(dataloader.encode_batches(clip.vision, views * 60, PREPROCESS, CPU))
    assert errors == cpu_errors
    torch.testing.assert_close(features, cpu_features, rtol=0, atol=1e-3)


@needs_cuda
def test_gpu_recovers_from_real_out_of_memory(views):
    bytes_per_image = torch.cuda.get_device_properties(0).total_memory // 10

    def run_tower(pixels):
        torch.empty(len(pixels) * bytes_per_image, dtype=torch.uint8, device=CUDA)
        return pixels

    assert_decoded(dataloader.encode_batches(run_tower, views, PREPROCESS, CUDA), views)
