"""The benchmark's 30 datasets as features: 14 are precomputed, and 16 are encoded once and cached in the workspace."""

import json
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from nerp import prompts
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.config.options import EncoderOptions
from nerp.data.dataset import Split
from nerp.pipeline import feature_cache
from nerp.pipeline.class_features import encode_zero_shot_classes
from nerp.pipeline.context import RunContext
from nerp.utils.arrays import normalize_rows

BACKBONES = {
    "SigLIP2": ("ViT-B-16-SigLIP2", "webli"),
    "B32": ("ViT-B-32", "openai"),
    "B16": ("ViT-B-16", "openai"),
}
PRECOMPUTED_BACKBONES = ("SigLIP2", "B32")
PRECISION = "int8"  # that of the precomputed features
# The number of test images of each class, in path order.
STANDARD_DATASETS = {"EuroSAT": 50, "Flowers": 7, "CIFAR-100": 7, "Fashion-MNIST": 50}
UNRELATED = "unrelated"


@dataclass(frozen=True)
class EncodedDataset:
    features: np.ndarray
    labels: np.ndarray
    prototypes: np.ndarray
    names: np.ndarray
    template: str = "a photo of a {}."
    scale: float = 100.0

    @property
    def is_near_chance(self):
        """Whether zero-shot accuracy is under 30% and 2.5 times chance, or within 10 points of chance."""
        accuracy = np.mean((self.features @ self.prototypes.T).argmax(axis=1) == self.labels)
        chance = 1 / len(self.prototypes)
        return accuracy < max(min(0.3, 2.5 * chance), chance + 0.1)


def read_suite(data):
    return json.loads((data.shared / "data/suite/suite.json").read_text())


def load_datasets(data, backbone, *, cached_only=False):
    """Return the datasets by name, and the dataset of unrelated photographs (None if `cached_only` excludes it)."""
    datasets = {}
    if backbone in PRECOMPUTED_BACKBONES:
        for path in sorted((data.shared / "data/features").glob("*.npz")):
            datasets[path.stem] = _read_precomputed(path, backbone.lower())
    for dataset_name in (*read_suite(data), *STANDARD_DATASETS, UNRELATED):
        if not cached_only or get_cache_path(data, backbone, dataset_name, PRECISION).exists():
            datasets[dataset_name] = load_dataset(data, backbone, dataset_name, PRECISION)
    unrelated = datasets.pop(UNRELATED, None)
    return datasets, unrelated


def load_dataset(data, backbone, dataset_name, precision=None):
    path = get_cache_path(data, backbone, dataset_name, precision)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **vars(_encode_dataset(data, backbone, dataset_name, precision)))
    with np.load(path) as arrays:
        return EncodedDataset(**{name: array if array.ndim else array.item() for name, array in arrays.items()})


def get_cache_path(data, backbone, dataset_name, precision):
    return data.workspace / "benchmark" / (f"{backbone}-{precision}" if precision else backbone) / f"{dataset_name}.npz"


def _read_precomputed(path, prefix):
    with np.load(path) as arrays:
        features = normalize_rows(arrays[f"{prefix}_features"].astype(np.float32))
        prototypes = normalize_rows(arrays[f"{prefix}_prototypes"].astype(np.float32))
        return EncodedDataset(features, arrays["labels"].astype(int), prototypes, arrays["class_names"])


def _encode_dataset(data, backbone, dataset_name, precision):
    names, templates, split = _open_dataset(data, dataset_name)
    with closing(RunContext(EncoderOptions.load(workspace=data.workspace, precision=precision))) as context:
        model = resolve_backbone(context.workspace, *BACKBONES[backbone])
        images = feature_cache.hash_images(context, split)
        features, skipped = feature_cache.extract_backbone_features(context, model, images)
        prototypes = encode_zero_shot_classes(context, model, names, templates)
        with context.acquire_model(model) as clip:
            scale = clip.logit_scale
    labels = split.exclude_paths(skipped).labels
    return EncodedDataset(features, labels, prototypes, np.array(names), templates[0], scale)


def _open_dataset(data, dataset_name):
    if dataset_name in STANDARD_DATASETS:
        dataset = data.open_dataset(dataset_name)
        test = dataset.test.take(dataset.test.paths.argsort())
        count = STANDARD_DATASETS[dataset_name]
        rows = np.concatenate([np.flatnonzero(test.labels == label)[:count] for label in range(len(dataset.classes))])
        return dataset.classes, prompts.get_templates("dataset", dataset.standard_name), test.take(rows)
    directory = data.shared / "data/suite" / dataset_name
    if dataset_name == UNRELATED:
        class_directories = {"thing": directory}
    else:
        class_directories = {child.name: child for child in sorted(directory.iterdir())}
    paths_by_class = [sorted(child.glob("*.*")) for child in class_directories.values()]
    labels = np.repeat(np.arange(len(paths_by_class)), [len(paths) for paths in paths_by_class])
    all_paths = np.array([str(path) for paths in paths_by_class for path in paths], object)
    template = read_suite(data).get(dataset_name, {}).get("template", EncodedDataset.template)
    return list(class_directories), [template], Split(all_paths, labels)
