"""Neutral-reference correction (NeRP) of tuned CLIP models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nerp.errors import check_system

if TYPE_CHECKING:
    from nerp.api import fit
    from nerp.classifier.classifier import Classifier
    from nerp.correctors.estimator import PoolHeadClassifier
    from nerp.correctors.nerp.calibration import calibrate
    from nerp.correctors.nerp.flip import flip
    from nerp.correctors.nerp.neighbours import look_alikes
    from nerp.correctors.nerp.priors import prior
    from nerp.correctors.pool.head import PoolHead
    from nerp.errors import NerpError
    from nerp.evaluation.metrics import score

__all__ = [
    "Classifier",
    "NerpError",
    "PoolHead",
    "PoolHeadClassifier",
    "calibrate",
    "fit",
    "flip",
    "look_alikes",
    "prior",
    "score",
]

# Each is imported when first used, so that a command or script loads only the libraries that it needs.
_MODULES = {
    "Classifier": "classifier.classifier",
    "NerpError": "errors",
    "PoolHead": "correctors.pool.head",
    "PoolHeadClassifier": "correctors.estimator",
    "calibrate": "correctors.nerp.calibration",
    "fit": "api",
    "flip": "correctors.nerp.flip",
    "look_alikes": "correctors.nerp.neighbours",
    "prior": "correctors.nerp.priors",
    "score": "evaluation.metrics",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nerp' has no attribute {name!r}")
    if _MODULES[name].startswith(("classifier.", "api")):  # the functions on arrays run on any platform
        check_system()
    return getattr(import_module(f"nerp.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
