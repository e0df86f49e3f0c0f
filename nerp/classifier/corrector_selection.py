"""Select the corrector that `nerp fit` uses."""

from dataclasses import dataclass
from pathlib import Path

from nerp.classifier.cross_validation import HeldOutAccuracy
from nerp.config.options import FitOptions
from nerp.correctors.base import get_corrector_class
from nerp.correctors.pool.samples import can_fit_head
from nerp.data.dataset import Dataset
from nerp.errors import NerpError


@dataclass(frozen=True)
class FitResult:
    model_directory: Path
    run_id: str
    notes: list[str]
    accuracy: HeldOutAccuracy | None


def requires_graph(options: FitOptions) -> bool:
    """Return whether the corrector needs a graph. `options` suffice, since `auto` selects NeRP only for thresholds."""
    if options.corrector == "auto":
        return bool(options.thresholds)
    return get_corrector_class(options.corrector).uses_graph


def select_corrector(
    options: FitOptions, dataset: Dataset, is_tuned: bool, labelled_count: int, pool_count: int
) -> tuple[str, str]:
    """Return the name of the corrector for `options` and the image counts, and the reason for selecting it.

    The order of preference is that of the gains in the accuracy benchmarks. No label affects the selection.
    """
    class_count = len(dataset.classes)
    can_fit_pool_head = can_fit_head(labelled_count, pool_count, class_count)
    if options.corrector == "pool" and not can_fit_pool_head:
        raise NerpError(
            f"--corrector pool needs more images for {class_count:,} classes, got {labelled_count + pool_count}."
        )
    if options.corrector != "auto":
        return options.corrector, "It was selected with --corrector."
    if options.thresholds:
        return "nerp", "It was selected because --tau and --delta are set."
    if can_fit_pool_head and pool_count:
        return "pool", "The pool is large enough to estimate each class's mean feature."

    cause = "The pool is too small to fit on" if pool_count else "No --pool was specified, which would gain more"
    if is_tuned and dataset.base_count < class_count:
        return "blend", f"{cause}; averaging with zero-shot CLIP offsets the tuned model's bias toward base classes."
    if can_fit_pool_head:
        return "pool", f"{cause}; the classes' mean features are estimated from the labelled images."
    return "none", f"{cause}, and {'too few images are' if labelled_count else 'no image is'} labelled."
