import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from nerp.images import decode, memory_budget


@pytest.mark.parametrize(("image_size", "expected_concurrency"), [(800, 1), (600, 2), (64, 4)])
def test_budget_limits_concurrent_decodes(monkeypatch, image_size, expected_concurrency):
    monkeypatch.setattr(memory_budget, "LIMIT_BYTES", 8 << 20)
    monkeypatch.setattr(memory_budget, "UNIT_BYTES", 1 << 18)
    monkeypatch.setattr(memory_budget, "_budget", memory_budget.MemoryBudget())
    Image.new("1", (image_size, image_size)).save("image.png")
    active_images = []

    def measure_concurrency(image):
        active_images.append(image)
        time.sleep(0.2)
        concurrency = len(active_images)
        active_images.pop()
        return concurrency

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(decode.read_and_apply, "image.png", measure_concurrency) for _ in range(4)]
    assert max(future.result() for future in futures) == expected_concurrency


def test_image_over_budget_is_unreadable(monkeypatch):
    Image.new("RGB", (64, 64)).save("image.webp")
    monkeypatch.setitem(decode.BYTES_PER_PIXEL, "WEBP", 1 << 20)
    assert decode.read_image("image.webp").reason == "too large to decode within 2 GB of memory"


def test_stripwise_compositing_matches_full_image():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(700, 800, 4), dtype=np.uint8))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert decode.read_image(image) == expected
