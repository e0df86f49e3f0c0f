"""The source of a dataset graph's classes, stored so that a refresh can read them again."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from nerp.config.options import FitOptions, RunOptions, TuningOptions
from nerp.data.catalog import CATALOG, open_dataset, open_fit_dataset
from nerp.data.dataset import Dataset

# The key of each field in the settings of a graph record.
STORED_NAMES = {
    "location": "place",
    "classes_file": "classes",
    "data_root": "data_root",
    "is_fit": "fitted",
    "extra_inputs": "later",
}


class ClassSource(BaseModel):
    """The arguments that open a dataset. Paths are not resolved, so a retargeted symlink is followed."""

    model_config = ConfigDict(
        frozen=True, alias_generator=STORED_NAMES.__getitem__, validate_by_name=True, serialize_by_alias=True
    )

    location: str | None  # a directory, a manifest or a standard dataset's name; None for a fit without --train
    classes_file: Path | None = None
    data_root: Path | None = None  # set for a standard dataset
    is_fit: bool = False
    extra_inputs: tuple[Path, ...] = ()  # a fit's --train inputs after the first

    @staticmethod
    def from_dataset(dataset: Dataset, options: TuningOptions) -> "ClassSource":
        classes_file = options.classes and options.classes.absolute()
        if isinstance(options, FitOptions):
            inputs = tuple(path.absolute() for path in options.train)
            location = str(inputs[0]) if inputs else None
            return ClassSource(location=location, classes_file=classes_file, is_fit=True, extra_inputs=inputs[1:])
        assert isinstance(options, RunOptions)
        if dataset.is_standard and (options.data_root / CATALOG[dataset.name].directory).resolve() == dataset.path:
            return ClassSource(location=dataset.name, data_root=options.data_root.absolute())
        return ClassSource(location=str(dataset.path), classes_file=classes_file)

    @property
    def path(self) -> Path:
        """The path that must exist for `load_dataset` to succeed."""
        if self.data_root:
            return self.data_root / CATALOG[str(self.location)].directory
        return Path(self.location or str(self.classes_file))

    def load_dataset(self, cache_directory: Path) -> Dataset:
        if self.is_fit:
            inputs = [Path(self.location), *self.extra_inputs] if self.location else []
            return open_fit_dataset(inputs, self.classes_file, cache_directory)
        data_root = self.data_root or Path()
        return open_dataset(str(self.location), data_root, classes_file=self.classes_file, cache=cache_directory)
