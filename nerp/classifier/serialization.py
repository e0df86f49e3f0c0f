"""Read and write a model directory: `model.json` and the safetensors file that it references."""

import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from safetensors.numpy import load, save

from nerp.classifier.ood_detection import UnknownDetector
from nerp.config.options import EncoderOptions, TunerName
from nerp.correctors import CORRECTORS
from nerp.correctors.base import Corrector, Evidence, FittedCorrector, get_corrector_class
from nerp.correctors.nerp.corrector import Nerp
from nerp.data.classes.prompt_text import ClassText
from nerp.data.dataset import Dataset
from nerp.data.text_files import read_json
from nerp.errors import NerpError, format_validation_error
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.utils.arrays import Floats
from nerp.utils.files import remove_stale_temporaries, write_atomically

if TYPE_CHECKING:
    from nerp.backbones.spec import Backbone
    from nerp.models.tuned_model import TunedModel

type Arrays = dict[str, NDArray[Any]]

FORMAT = 3
CARD_FILE = "model.json"
ARRAYS_FILE_PATTERN = re.compile(r"model-[0-9a-f]{16}\.safetensors")

# Each table maps the Python names of a type to its stored names. Keys may be renamed; values are the file format.
BACKBONE_NAMES = {"backbone": "backbone", "pretrained": "pretrained", "digest": "digest", "network": "network"}
CARD_NAMES = {
    "format": "format",
    "arrays_file": "arrays",
    "corrector": "corrector",
    "corrector_parameters": "parameters",
    "evidence": "evidence",
    "reason": "reason",
    "labels": "labels",
    "names": "names",
    "base_class_count": "base_classes",
    "tuner": "tuner",
    "recipe": "recipe",
    "templates": "templates",
    "weights": "weights",
    "finetuned": "finetuned",
    "image_tower": "image_tower",
    "summary": "summary",
}
HEAD_NAMES = {
    "scale": "scale",
    "tuned": "tuned",
    "shares": "shares",
    "zero_shot": "zero_shot",
    "start": "start",
    "seen": "seen",
    "changes_images": "changes_images",
}
DETECTOR_NAMES = {
    "exemplars": "exemplars",
    "spacings": "spacings",
    "prototypes": "prototypes",
    "represented": "represented",
    "mean": "mean",
    "std": "spread",
    "weights": "weights",
    "reference_scores": "own_scores",
}


class BackboneReference(BaseModel):
    """Identifies a backbone. A model directory does not contain the backbone's weights."""

    model_config = ConfigDict(alias_generator=BACKBONE_NAMES.__getitem__, populate_by_name=True)

    backbone: str
    pretrained: str
    digest: str
    network: dict[str, Any] | None = None  # the architecture and preprocessing; None in models from 0.2.0


class ModelCard(BaseModel):
    """The content of `model.json`."""

    model_config = ConfigDict(alias_generator=CARD_NAMES.__getitem__, populate_by_name=True)

    format: int = FORMAT
    arrays_file: str = ""
    corrector: str
    corrector_parameters: dict[str, Any] = {}
    evidence: Evidence
    reason: str  # why this corrector was selected
    labels: tuple[str, ...]
    names: tuple[ClassText, ...]  # each class's text in the prompts
    base_class_count: int  # the base classes come first, and had labelled images
    tuner: TunerName
    recipe: dict[str, Any]
    templates: tuple[str, ...]
    weights: BackboneReference
    finetuned: BackboneReference | None = None
    image_tower: str = ""  # the `Backbone.key`, if prediction needs only the untuned backbone's features
    summary: tuple[str, ...] = ()  # the lines that `nerp fit` printed


@dataclass(frozen=True)
class SavedModel:
    card: ModelCard
    head: LogitHead
    corrector: Corrector
    tuner_state: Arrays
    detector: UnknownDetector | None = None
    labelled_digests: frozenset[str] = frozenset()  # of the labelled images that the model was fitted on

    def predict_proba(self, features: Features) -> Floats:
        batches = [np.empty((0, len(self.head)), np.float32)]
        for _, output in self.head.iter_batches(features):
            batches.append(self.corrector.predict(output).compute_probabilities())
        return np.concatenate(batches)


def build_saved_model(
    options: EncoderOptions,
    model: "TunedModel",
    dataset: Dataset,
    head: LogitHead,
    fitted: FittedCorrector,
    reason: str,
) -> SavedModel:
    from nerp.backbones.loading import hub  # these import torch, which reading a model does not need
    from nerp.backbones.loading.restore import serialize_network
    from nerp.backbones.loading.weight_files import resolve_weights_path

    def make_reference(backbone: "Backbone", pretrained: str) -> BackboneReference:
        network = serialize_network(backbone)
        return BackboneReference(backbone=backbone.name, pretrained=pretrained, digest=backbone.digest, network=network)

    weights_file = Path(options.pretrained).expanduser()
    pretrained = str(resolve_weights_path(weights_file)) if weights_file.is_file() else options.pretrained
    finetuned = None
    if model.backbone != model.frozen_backbone:
        hub_name = hub.infer_hub_name(Path(model.backbone.weights))  # unlike a path, it is valid on other machines
        finetuned = make_reference(model.backbone, hub_name or model.backbone.weights)

    corrector = fitted.corrector
    card = ModelCard(
        corrector=fitted.name,
        corrector_parameters=TypeAdapter(type(corrector)).dump_python(corrector, mode="json"),
        evidence=fitted.evidence,
        reason=f"{reason} {corrector.calibration.reason}" if isinstance(corrector, Nerp) else reason,
        labels=dataset.ids,
        names=dataset.texts,
        base_class_count=dataset.base_count,
        tuner=model.method,
        recipe=model.recipe.model_dump(),
        templates=model.recipe.resolve_templates(dataset.standard_name).tuned,
        weights=make_reference(model.frozen_backbone, pretrained),
        finetuned=finetuned,
        image_tower="" if model.changes_image_tower or model.method == "cocoop" else model.frozen_backbone.key,
    )
    if not corrector.uses_zero_shot():
        head = replace(head, zero_shot=None)
    tuner_state = {name: tensor.numpy() for name, tensor in model.tuner.state_dict().items()} if model.tuner else {}
    return SavedModel(card, head, corrector, tuner_state)


def check_writable(directory: Path) -> None:
    """Raise `NerpError` unless a model can be written to `directory`."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise NerpError(f"--out must be a directory, but {ancestor} is a file.")
    try:  # only an attempt detects all of missing permissions, a read-only file system and an overlong name
        with TemporaryDirectory(dir=ancestor) as temporary_directory:
            for name in directory.absolute().relative_to(ancestor.absolute()).parts:
                Path(temporary_directory, name).mkdir(exist_ok=True)
    except OSError as error:
        raise NerpError(f"The model cannot be written to {directory}: {error.strerror}.") from None
    if (directory / CARD_FILE).exists():
        read_card(directory)  # so that a file from another program or a newer nerp is not overwritten


def write_model(directory: Path, model: SavedModel) -> None:
    """Write `model` to `directory`. The card is replaced last, so an existing model stays valid until then."""
    check_writable(directory)
    arrays_content = save(_serialize_arrays(model))
    card = model.card.model_copy(update={"arrays_file": _make_arrays_file_name(arrays_content)})
    card_content = card.model_dump_json(indent=2, by_alias=True).encode() + b"\n"
    with _lock_directory(directory):  # otherwise a concurrent writer could delete this card's arrays
        for name, content in ((card.arrays_file, arrays_content), (CARD_FILE, card_content)):
            with write_atomically(directory / name) as temporary:
                temporary.write_bytes(content)
        for path in list(directory.iterdir()):
            if ARRAYS_FILE_PATTERN.fullmatch(path.name) and path.name != card.arrays_file:
                path.unlink()
    remove_stale_temporaries([directory])


def read_card(directory: Path) -> ModelCard:
    path = directory / CARD_FILE
    if not path.is_file():
        raise NerpError(f"{directory} is not a model directory: it has no {CARD_FILE}. Create one with `nerp fit`.")
    content = read_json(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT:
        raise NerpError(f"The model {directory} was written by a newer nerp; upgrade to open it.")
    try:
        return ModelCard.model_validate(content)
    except ValidationError as error:
        raise NerpError(f"{path} is not a valid model card ({format_validation_error(error)}).") from None


def read_model(directory: Path) -> SavedModel:
    card, arrays = _read_files(directory)
    head = LogitHead(**_deserialize_group(arrays, "scorer", HEAD_NAMES))
    if not len(set(card.labels)) == len(card.labels) == len(card.names) == len(head):
        raise NerpError(
            f"{directory / CARD_FILE} does not match its arrays; to change the classes, run `nerp fit` again."
        )
    corrector = _deserialize_corrector(directory, card, arrays, head)
    detector_state = _deserialize_group(arrays, "detector", DETECTOR_NAMES)
    detector = UnknownDetector(**detector_state) if detector_state else None
    digests = arrays.get("labelled.digests", np.empty(0)).tobytes().decode().split()
    return SavedModel(card, head, corrector, _select_group(arrays, "tuner"), detector, frozenset(digests))


def _serialize_arrays(model: SavedModel) -> Arrays:
    digests = " ".join(sorted(model.labelled_digests)).encode()
    return {
        **_serialize_group(vars(model.head), "scorer", HEAD_NAMES),
        **_serialize_group(model.corrector.get_state(), "corrector"),
        **_serialize_group(model.tuner_state, "tuner"),
        **_serialize_group(vars(model.detector) if model.detector else {}, "detector", DETECTOR_NAMES),
        "labelled.digests": np.frombuffer(digests, np.uint8),
    }


def _serialize_group(state: Mapping[str, Any], group: str, stored_names: Mapping[str, str] | None = None) -> Arrays:
    """Convert `state` to arrays named GROUP.NAME, omitting None. Without `stored_names`, its keys are the names."""
    if stored_names:
        state = {stored_names[name]: value for name, value in state.items()}
    return {f"{group}.{name}": np.array(value, order="C") for name, value in state.items() if value is not None}


def _deserialize_group(arrays: Arrays, group: str, stored_names: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Invert `_serialize_group` for `group`. A 0-d array becomes a Python scalar."""
    state = {name: array if array.ndim else array.item() for name, array in _select_group(arrays, group).items()}
    if stored_names:
        return {name: state[stored_name] for name, stored_name in stored_names.items() if stored_name in state}
    return state


def _select_group(arrays: Arrays, group: str) -> Arrays:
    prefix = f"{group}."
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _deserialize_corrector(directory: Path, card: ModelCard, arrays: Arrays, head: LogitHead) -> Corrector:
    """Restore the corrector of `card` from `arrays`, and validate it by predicting one dummy image with `head`."""
    if card.corrector not in CORRECTORS:
        raise NerpError(f"The model {directory} uses the corrector {card.corrector!r}, which is not registered.")
    try:
        corrector = TypeAdapter(get_corrector_class(card.corrector)).validate_python(card.corrector_parameters)
    except ValidationError as error:
        raise NerpError(
            f"{directory / CARD_FILE} has an invalid corrector parameter ({format_validation_error(error)})."
        ) from None
    try:
        corrector.load_state(_deserialize_group(arrays, "corrector"))
        corrector.predict(head(_make_dummy_features(head)))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        raise NerpError(f"The arrays of {directory} do not match the corrector {card.corrector!r}.") from None
    return corrector


def _make_dummy_features(head: LogitHead) -> Features:
    width = head.tuned.shape[1]
    tuned = np.ones((1, len(head.shares) * width), np.float32)
    return Features.from_arrays(tuned, tuned[:, :width], None, None, "")


def _read_files(directory: Path) -> tuple[ModelCard, Arrays]:
    card = read_card(directory)
    path = directory / card.arrays_file
    try:
        content = path.read_bytes() if ARRAYS_FILE_PATTERN.fullmatch(card.arrays_file) else b""
    except FileNotFoundError:
        if read_card(directory).arrays_file == card.arrays_file:
            raise NerpError(f"{path} is missing; copy the model again, or fit it again.") from None
        return _read_files(directory)  # a concurrent fit replaced the model
    if _make_arrays_file_name(content) != card.arrays_file:
        raise NerpError(f"{path} is corrupt; copy the model again, or fit it again.")
    return card, load(content)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock its file descriptor, so that no lock file remains in it."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _make_arrays_file_name(content: bytes) -> str:
    return f"model-{xxhash.xxh3_64_hexdigest(content)}.safetensors"
