"""The four benchmark datasets, and table formatting."""

import gzip
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from nerp.data.catalog import open_dataset
from nerp.utils.formatting import format_markdown

FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
FASHION_SPLITS = {"train": ("train", range(1000)), "val": ("train", range(1000, 1200)), "test": ("t10k", range(1500))}


@dataclass(frozen=True)
class BenchmarkData:
    shared: Path
    fashion_mnist: Path
    workspace: Path

    @staticmethod
    def from_arguments(parser):
        """Add the data options to `parser`, and return the data and all parsed arguments."""
        parser.add_argument("--shared", type=Path, default=Path("../shared"), help="with data/ and reference/")
        parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
        parser.add_argument("--workspace", type=Path, default=Path("nerp-work"))
        arguments = parser.parse_args()
        return BenchmarkData(arguments.shared, arguments.fashion_mnist, arguments.workspace), arguments

    @cached_property
    def sources(self):
        """Each dataset's standard name or directory, and its class list."""
        return {
            "EuroSAT": ("eurosat", None),
            "Flowers": ("oxford_flowers", None),
            "CIFAR-100": (str(self.shared / "data/cifar100"), None),
            "Fashion-MNIST": self._unpack_fashion(),
        }

    def open_dataset(self, name):
        source, classes = self.sources[name]
        return open_dataset(source, self.shared / "data", classes_file=classes)

    def _unpack_fashion(self):
        directory = self.workspace.resolve() / "benchmark/fashion_mnist"
        classes = directory.with_suffix(".json")
        if not classes.exists():
            for split, (part, indices) in FASHION_SPLITS.items():
                images = self._read_idx(f"{part}-images-idx3", header=16).reshape(-1, 28, 28)
                labels = self._read_idx(f"{part}-labels-idx1", header=8)
                for index in indices:
                    path = directory / split / str(labels[index]) / f"{part}-{index:05}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(images[index]).save(path)
            classes.write_text(json.dumps(dict(enumerate(FASHION))))
        return str(directory), classes

    def _read_idx(self, name, header):
        return np.frombuffer(gzip.decompress((self.fashion_mnist / f"{name}-ubyte.gz").read_bytes()), np.uint8)[header:]


def format_gain(gain):
    return "" if gain is None else f"{round(gain, 1) + 0:+.1f}".replace("-", "−")


def print_table(heading, columns, rows):
    print(f"\n### {heading}\n", *format_markdown(columns, rows), sep="\n", flush=True)
