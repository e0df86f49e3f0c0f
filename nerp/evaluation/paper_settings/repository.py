"""Read a clone of the NeRP authors' repository. Its Python files are parsed and never executed."""

import ast
import gzip
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from nerp.errors import NerpError, format_error

Settings = dict[str, Any]  # by the authors' dotted names, such as TEST.TAU

# The authors' name for each standard dataset.
DATASETS = {
    "Caltech101": "caltech101",
    "DescribableTextures": "dtd",
    "EuroSAT": "eurosat",
    "FGVCAircraft": "fgvc_aircraft",
    "Food101": "food101",
    "ImageNet": "imagenet",
    "ImageNetA": "imagenet_a",
    "ImageNetR": "imagenet_r",
    "ImageNetSketch": "imagenet_sketch",
    "ImageNetV2": "imagenetv2",
    "OxfordFlowers": "oxford_flowers",
    "OxfordPets": "oxford_pets",
    "StanfordCars": "stanford_cars",
    "SUN397": "sun397",
    "UCF101": "ucf101",
}


@dataclass(frozen=True)
class Trainer:
    """The names of one tuner's files in the repository."""

    name: str
    priors_directory: str
    recipe: str  # under configs/trainers
    imagenet_recipe: str
    transfer_recipe: str
    neutral_context: str = "before"


TRAINERS = {
    "cocoop": Trainer(
        "CoCoOp_NeRP",
        "CoCoOp_NeRP",
        "CoCoOp/vit_b16_c4_ep10_batch1_ctxv1",
        "CoCoOp/vit_b16_c4_ep10_batch1_ctxv1",
        "CoCoOp/vit_b16_c4_ep5_batch1_cross_datasets",
        neutral_context="over",
    ),
    "mma": Trainer(
        "MultiModalAdapter_NeRP",
        "MMA_NeRP",
        "MultiModalAdapter/vit_b16_ep5",
        "MultiModalAdapter/vit_b16_ep5_imnet",
        "MultiModalAdapter/vit_b16_ep1_cross_datasets",
    ),
    "mmrl": Trainer("MMRL_NeRP", "MMRL_NeRP", "MMRL/vit_b16", "MMRL/vit_b16_imagenet", "MMRL/vit_b16_cross_datasets"),
    "promptsrc": Trainer(
        "PromptSRC_NeRP",
        "PromptSRC_NeRP",
        "PromptSRC/vit_b16_c2_ep20_batch4_4+4ctx",
        "PromptSRC/vit_b16_c2_ep20_batch4_4+4ctx",
        "PromptSRC/vit_b16_c2_ep20_batch4_4+4ctx_cross_datasets",
        neutral_context="none",
    ),
}


@dataclass(frozen=True)
class AuthorsRepository:
    root: Path

    def read_settings(self, trainer: str) -> tuple[dict[str, Settings], dict[str, Settings]]:
        """Return `trainer`'s novel-class and transfer settings by dataset: the branches of `if subsample == "new"`."""
        with self._guard_read("trainers/config.py") as path:
            branch = _find_branch(ast.parse(path.read_bytes()), trainer)
            if branch is None:
                raise NerpError(f"{path} has no settings for {trainer}.")
            novel_branch = _find_branch(ast.Module(branch.body, []), "new")
            if novel_branch is None:
                raise ValueError("it has no branch for the novel classes")
            return _parse_first_dict(novel_branch.body), _parse_first_dict(novel_branch.orelse)

    def read_defaults(self) -> Settings:
        """Return the assignments in `train.py` such as `cfg.TEST.TAU = 0.0`."""
        with self._guard_read("train.py") as path:
            assignments = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Assign))
            targets = ((ast.unparse(node.targets[0]), node.value) for node in assignments)
            return {
                name.removeprefix("cfg."): ast.literal_eval(value)
                for name, value in targets
                if name.startswith("cfg.TEST.")
            }

    def read_pairs(self, directory: str) -> dict[str, list[Any]]:
        """Return the pairs in `directory` by dataset. The suffix `_sub` denotes a dataset's novel classes."""
        with self._guard_read(f"priors/{directory}/class_pairs.json.gz") as path:
            return TypeAdapter(dict[str, list[Any]]).validate_python(json.loads(gzip.decompress(path.read_bytes())))

    def read_mean_image(self, dataset: str) -> bytes | None:
        """Return the mean image of `dataset` as PNG bytes. The ImageNet variants use ImageNet's."""
        name = f"{'ImageNet' if 'ImageNet' in dataset else dataset}_train_image_mean.png"
        with self._guard_read("priors/train_image_mean.zip") as path, zipfile.ZipFile(path) as archive:
            return archive.read(name) if name in archive.namelist() else None

    def read_recipe(self, name: str) -> Settings | None:
        if not (self.root / f"configs/trainers/{name}.yaml").exists():
            return None
        with self._guard_read(f"configs/trainers/{name}.yaml") as path:
            return dict(_flatten_settings(yaml.safe_load(path.read_bytes())))

    @contextmanager
    def _guard_read(self, name: str) -> Iterator[Path]:
        """Yield the path of the file `name`, and convert parse errors in the block to `NerpError`."""
        path = self.root / name
        if not path.is_file():
            raise NerpError(f"{self.root} is not a clone of the NeRP authors' repository: {name} is missing.")
        corruption_errors = (AttributeError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error)
        try:
            yield path
        except (SyntaxError, ValueError, yaml.YAMLError, *corruption_errors) as error:
            raise NerpError(f"Cannot read the authors' settings in {path} ({format_error(error)}).") from None


def _find_branch(tree: ast.AST, value: str) -> ast.If | None:
    """Return the first `if` statement in `tree` that tests equality with `value`."""
    for node in ast.walk(tree):
        match node:
            case ast.If(test=ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value=constant)])) if (
                constant == value
            ):
                return node
    return None


def _parse_first_dict(statements: list[ast.stmt]) -> dict[str, Settings]:
    dict_nodes = (node for node in ast.walk(ast.Module(statements, [])) if isinstance(node, ast.Dict) and node.keys)
    return TypeAdapter(dict[str, Settings]).validate_python(ast.literal_eval(next(dict_nodes, "{}")))


def _flatten_settings(tree: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
