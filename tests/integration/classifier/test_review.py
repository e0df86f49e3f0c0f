"""Review item selection with a fitted model."""

from pathlib import Path

import numpy as np
from PIL import Image

import nerp
from nerp.classifier.review.review import select_review_items


def test_declined_images_are_not_selected_again(fit, animals):
    fit(train=animals / "train")
    pool, random = Path("pool").absolute(), np.random.default_rng(0)
    pool.mkdir()
    for index in range(10):
        Image.fromarray(random.integers(256, size=(2, 2, 3), dtype=np.uint8)).save(pool / f"{index}.png")

    def select_pool_paths(*declined_paths):
        Path("round.csv").write_text("path,label\n" + "".join(f"{path},\n" for path in declined_paths))
        train = [animals / "train", *[Path("round.csv")] * bool(declined_paths)]
        items = select_review_items(nerp.Classifier.load("model"), pool, train, 3)
        return {item.path for item in items if item.label is None}

    first = select_pool_paths()
    second = select_pool_paths(*first)
    assert len(second) == len(first) == 3
    assert first.isdisjoint(second)
    assert select_pool_paths(*pool.iterdir()) == first
