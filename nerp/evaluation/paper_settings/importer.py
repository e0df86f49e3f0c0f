"""Write the authors' settings for one tuner as two `nerp.toml` files, with their pairs and mean images."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from nerp.config.options import DatasetOptions
from nerp.data.catalog import CATALOG, open_dataset
from nerp.data.classes.names import make_match_key
from nerp.errors import NerpError, format_truncated_list, format_validation_error
from nerp.evaluation.paper_settings import translation
from nerp.evaluation.paper_settings.repository import DATASETS, TRAINERS, AuthorsRepository, Settings
from nerp.models.tuners.recipe import get_published_values
from nerp.utils.files import write_atomically

TRANSFER_DIRECTORY = "transfer"
MAX_REPORTED_NAMES = 100


def import_settings(root: Path, tuner: str, output_directory: Path, data_root: Path) -> list[str]:
    """Import the settings of `tuner` from the clone at `root`, and return the messages to print.

    Nothing is written if any file is invalid or would overwrite different content in `output_directory`.
    """
    importer = _Importer(AuthorsRepository(root), tuner, data_root)
    novel_settings, transfer_settings = importer.repository.read_settings(TRAINERS[tuner].name)
    novel_count = importer.add_protocol(novel_settings, transfer=False)
    transfer_count = importer.add_protocol(transfer_settings, transfer=True)
    messages = list(dict.fromkeys(importer.messages))
    if not novel_count and not transfer_count:
        raise NerpError(" ".join([f"{root} has no setting for {tuner} that can be imported.", *messages]))

    files = {output_directory / name: content for name, content in importer.files.items()}
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise NerpError(f"{path} exists and has different content; choose another --out.")
    for path, content in files.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    if importer.missing_datasets:
        names = format_truncated_list(sorted(importer.missing_datasets))
        messages.append(f"Not in {data_root}: {names}. A run will skip and list their unmatched class names.")
    transfer_config = output_directory / TRANSFER_DIRECTORY / "nerp.toml"
    return [
        *messages,
        f"Imported {novel_count} base-to-novel and {transfer_count} transfer settings for {tuner}. Use them with:",
        f"  nerp run all --config {output_directory / 'nerp.toml'}",
        f"  nerp run all --config {transfer_config} [--protocol domain-generalization]",
    ]


@dataclass
class _Importer:
    """Collects the output files in memory. An `upstream_name` is a dataset's name in the authors' repository."""

    repository: AuthorsRepository
    tuner: str
    data_root: Path
    files: dict[Path, bytes] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    missing_datasets: set[str] = field(default_factory=set)  # not in `data_root`, so their class names are unchecked

    def add_protocol(self, settings_by_dataset: dict[str, Settings], *, transfer: bool) -> int:
        """Add the files for `settings_by_dataset`, and return the number of datasets imported."""
        trainer = TRAINERS[self.tuner]
        directory = Path(TRANSFER_DIRECTORY if transfer else "")
        all_pairs = self.repository.read_pairs(trainer.priors_directory)
        defaults = self.repository.read_defaults()
        tables = {}
        for upstream_name, dataset_settings in settings_by_dataset.items():
            settings = defaults | dataset_settings
            pairs_key = upstream_name if transfer else f"{upstream_name}_sub"
            image = self.repository.read_mean_image(upstream_name)
            reason = _find_skip_reason(
                upstream_name, settings, has_pairs=pairs_key in all_pairs, has_image=image is not None
            )
            if reason:
                self.messages.append(
                    f"Skipped {upstream_name} ({'transfer' if transfer else 'base-to-novel'}): {reason}."
                )
                continue
            name = DATASETS[upstream_name]
            pairs_json = ",\n".join(map(json.dumps, self._match_pairs(name, all_pairs[pairs_key], transfer=transfer)))
            paths = {"pairs": f"pairs/{name}.json", "mean_image": f"mean_images/{name}.png"}
            self.files[directory / paths["pairs"]] = f"[\n{pairs_json}\n]\n".encode()
            self.files[directory / paths["mean_image"]] = image or b""
            tables[name] = translation.translate_flip_options(settings) | paths
            recipe = {} if transfer else self._build_dataset_recipe(upstream_name, dataset_settings)
            if recipe:
                tables[name]["set"] = recipe
            try:
                DatasetOptions(**tables[name])
            except ValidationError as error:
                detail = format_validation_error(error)
                raise NerpError(f"The authors' setting for {upstream_name} is not valid, {detail}.") from None

        imported_count = len(tables)
        config: dict[str, Any] = {"tuner": self.tuner, "neutral_context": trainer.neutral_context}
        if transfer:
            config["protocol"] = "cross-dataset"
            recipe = self._find_recipe_overrides(self._read_recipe(trainer.transfer_recipe), "imagenet")
            tables.setdefault("imagenet", {})["set"] = recipe
        config["datasets"] = dict(sorted(tables.items()))
        self.files[directory / "nerp.toml"] = tomli_w.dumps(config).encode()
        return imported_count

    def _build_dataset_recipe(self, upstream_name: str, dataset_settings: Settings) -> dict[str, Any]:
        trainer = TRAINERS[self.tuner]
        settings = self._read_recipe(trainer.imagenet_recipe if upstream_name == "ImageNet" else trainer.recipe)
        settings.pop("TRAINER.MMRL.REG_WEIGHT", None)  # set per dataset, both upstream and in nerp's recipe
        return self._find_recipe_overrides(settings | dataset_settings, DATASETS[upstream_name])

    def _read_recipe(self, name: str) -> Settings:
        settings = self.repository.read_recipe(name)
        if settings is None:
            self.messages.append(f"configs/trainers/{name}.yaml is missing from the clone, so nerp's recipe applies.")
        return settings or {}

    def _find_recipe_overrides(self, settings: Settings, dataset: str) -> dict[str, Any]:
        """Return the recipe fields in `settings` that differ from nerp's recipe for `dataset`."""
        defaults = get_published_values(self.tuner, dataset)
        values = translation.translate_recipe(self.tuner, settings)
        return {name: value for name, value in values.items() if value != defaults[name]}

    def _match_pairs(self, dataset_name: str, pairs: Sequence[Any], *, transfer: bool) -> Iterator[list[str]]:
        """Yield `pairs` with the dataset's class names.

        As in the authors' code, only the scored classes match, and a duplicate name matches its last class.
        """
        valid_pairs = list(filter(_is_pair, pairs))
        pair_names = [name for pair in valid_pairs for name in pair]
        names_by_key = {make_match_key(name): name for name in pair_names}
        if (self.data_root / CATALOG[dataset_name].directory).is_dir():
            dataset = open_dataset(dataset_name, self.data_root)
            scored = slice(0 if transfer else dataset.base_count, None)
            keys = map(make_match_key, dataset.classes[scored])
            names_by_key = dict(zip(keys, dataset.unique_class_names[scored], strict=True))
        else:
            self.missing_datasets.add(dataset_name)

        unmatched = sorted({name for name in pair_names if make_match_key(name) not in names_by_key})
        unmatched += [str(pair) for pair in pairs if not _is_pair(pair)]
        if unmatched:
            scope = "transfer" if transfer else "novel classes"
            names = format_truncated_list(unmatched, MAX_REPORTED_NAMES)
            self.messages.append(f"Skipped the pairs of {dataset_name} ({scope}) with unmatched names: {names}.")
        for pair in valid_pairs:
            first, second = map(make_match_key, pair)
            if first != second and first in names_by_key and second in names_by_key:
                yield [names_by_key[first], names_by_key[second]]


def _is_pair(item: object) -> bool:
    return isinstance(item, list) and list(map(type, item)) == [str, str]


def _find_skip_reason(upstream_name: str, settings: Settings, *, has_pairs: bool, has_image: bool) -> str | None:
    if upstream_name not in DATASETS:
        return "it is not one of the standard datasets"
    unsupported = translation.find_unsupported_settings(settings)
    if unsupported:
        return f"nerp has no option for {format_truncated_list(unsupported)}"
    if not has_pairs:
        return "the clone has no pairs for it"
    return None if has_image else "the clone has no mean image for it"
