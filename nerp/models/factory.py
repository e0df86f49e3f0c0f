"""Create the model that the options select, with all the validation that is possible without loading a backbone."""

import glob
import logging
from contextlib import suppress
from pathlib import Path

from nerp.backbones.loading.resolve import replace_weights
from nerp.backbones.loading.weight_files import list_shards
from nerp.backbones.spec import LOCAL_PREFIX, Backbone
from nerp.config.options import RunOptions, TuningOptions
from nerp.data.dataset import Dataset
from nerp.errors import NerpError
from nerp.models.precomputed import load_precomputed_model
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.registry import TUNERS, create_tuner, get_recipe_type
from nerp.store.file_digests import hash_files
from nerp.store.workspace import Workspace
from nerp.utils.hashing import fingerprint

logger = logging.getLogger(__name__)

# Recipe fields that an original checkpoint does not record, although its predictions depend on them.
UNRECORDED_FIELDS = {"template", "scale", "block", "first_block", "class_share"}


def create_model(
    workspace: Workspace, options: TuningOptions, backbone: Backbone, source: Dataset, seed: int
) -> TunedModel:
    """Create the model that `options` selects. If it `needs_training`, its tuner is validated against `backbone`."""
    if isinstance(options, RunOptions) and options.arrays:
        return load_precomputed_model(workspace, options, backbone, source, seed)
    if options.checkpoint:
        return _load_checkpoint_model(workspace, options, backbone, source, seed)

    method = options.tuner or "zeroshot"
    if method == "finetuned":
        raise NerpError("A finetuned model needs its weights; name them with --checkpoint.")
    if method == "zeroshot" and "residual" in options.prior_types:
        raise NerpError("A zeroshot model has no residual prior, since it would be zero.")
    recipe = get_recipe_type(method).from_published(method, source.standard_name, options.recipe_overrides)
    if method in TUNERS:
        create_tuner(method, recipe, backbone)
    return TunedModel(method, recipe, backbone, backbone)


def compute_checkpoint_digest(
    workspace: Workspace, options: TuningOptions, model: TunedModel, source: Dataset
) -> str | None:
    """Hash the file from which `model` was loaded. If each seed has its own file, the first one represents all."""
    pattern = options.checkpoint or (options.arrays if isinstance(options, RunOptions) else None)
    if not pattern:
        return None
    file = _find_first_seed_file(pattern, source) if "{seed}" in pattern else Path(str(model.file))
    if file is None:
        return fingerprint(pattern)
    return fingerprint(hash_files(workspace, [str(shard) for shard in list_shards(file)]))


def _find_first_seed_file(pattern: str, source: Dataset) -> Path | None:
    from nerp.models.tuners.checkpoints import resolve_checkpoint_path  # it imports torch

    dataset_pattern = str(Path(pattern.removeprefix(LOCAL_PREFIX)).expanduser()).replace("{dataset}", source.name)
    glob_pattern = glob.escape(dataset_pattern).replace("{seed}", "[0-9]*")
    for path in sorted(glob.glob(glob_pattern)):  # noqa: PTH207 - the pattern may be absolute
        with suppress(NerpError):  # a seed that is still training
            return resolve_checkpoint_path(Path(path))
    return None


def _load_checkpoint_model(
    workspace: Workspace, options: TuningOptions, backbone: Backbone, source: Dataset, seed: int
) -> TunedModel:
    from nerp.models.tuners.checkpoints import read_checkpoint  # it imports torch

    checkpoint = read_checkpoint(str(options.checkpoint), dataset=source.name, seed=seed)
    method = checkpoint.method
    path = checkpoint.path
    if options.tuner not in (None, method):
        raise NerpError(f"--tuner {options.tuner} contradicts {path}, which is a checkpoint of {method}.")
    if checkpoint.backbone_digest not in (None, backbone.digest):
        raise NerpError(f"{path} was tuned on other weights than {backbone.label}; name those with --backbone.")

    explicit_fields = {**checkpoint.recipe, **options.recipe_overrides}
    recipe = get_recipe_type(method).from_published(method, source.standard_name, explicit_fields)
    fields = recipe.model_dump() | {"template": recipe.resolve_templates(source.standard_name).tuned[0]}
    assumed_names = UNRECORDED_FIELDS - explicit_fields.keys()
    assumptions = [f"{name}={value!r}" for name, value in fields.items() if name in assumed_names]
    if assumptions:
        logger.info("%s is %s; assuming %s (change with --set NAME=VALUE)", path, method, ", ".join(assumptions))

    if method not in TUNERS:
        return TunedModel(method, recipe, replace_weights(workspace, backbone, path), backbone, file=str(path))
    tuner = create_tuner(method, recipe, backbone)
    checkpoint.load_into(tuner)
    return TunedModel(method, recipe, backbone, backbone, tuner.requires_grad_(False), str(path))
