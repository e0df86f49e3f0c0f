"""The Fashion-MNIST sample of `nerp demo`. See `fashion_mnist_licence.txt` for its attribution."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nerp.utils.files import write_atomically

SETTINGS: dict[str, Any] = {"tuner": "coop", "seeds": ["1"], "epochs": 50, "set": ["views=4"]}
BACKBONE = "ViT-B-32-quickgelu"  # a quarter of ViT-B/16's compute per image


def unpack_sample_dataset(parent: Path) -> Path:
    """Write the sample under `parent` as `train` and `test` with one directory per class. Return its directory."""
    directory = parent / "fashion_mnist_sample"
    with files("nerp.data").joinpath("fashion_mnist_sample.npz").open("rb") as file, np.load(file) as sample:
        for class_directory, images in sample.items():
            for index, pixels in enumerate(images):
                path = directory / class_directory / f"{index:02}.png"
                if not path.exists():
                    with write_atomically(path) as temporary_path:
                        Image.fromarray(pixels).save(temporary_path, "PNG")
    return directory
