"""The summary that `nerp fit` prints and stores in the model card."""

import numpy as np

from nerp.classifier.cross_validation import AccuracyEstimate, HeldOutAccuracy
from nerp.classifier.serialization import ModelCard, SavedModel
from nerp.correctors.pool.corrector import Pool
from nerp.evaluation.predictions import Predictions
from nerp.utils.arrays import Ints

MAX_FAVOURED_CLASSES = 5
MIN_REPORTED_BIAS = 0.05  # in logits
MIN_REPORTED_BALANCE_CONFIDENCE = 0.5
MAX_DISPLAYED_CLASSES = 30
CORRECTOR_DISPLAY_NAMES = {"pool": "the pool head", "nerp": "NeRP"}


def summarize_model(
    model: SavedModel, train_labels: Ints, on_pool: Predictions, skipped_count: int, class_balance: str
) -> list[str]:
    """Describe `model`, which was fitted on images with `train_labels`, and its predictions `on_pool`."""
    card = model.card
    pool_count = len(on_pool.original)
    novel_count = len(card.labels) - card.base_class_count
    lines = [
        f"Model: {card.tuner} on {card.weights.backbone}, with {card.base_class_count:,} base classes "
        f"({len(train_labels):,} labelled images) and {novel_count:,} novel classes.",
        f"{_describe_corrector(card, len(train_labels), pool_count)} {card.reason}",
        f"Classes and their labelled images: {_format_class_counts(card, train_labels)}.",
    ]
    if isinstance(head := model.corrector, Pool) and pool_count:
        lines.append(f"Excluded {head.unrelated:,} outliers and {head.duplicates:,} near-duplicates from the pool.")
        lines.append(_describe_class_balance(head, class_balance))
    bias = model.corrector.prior - np.median(model.corrector.prior)
    favoured = [label for label in np.argsort(-bias)[:MAX_FAVOURED_CLASSES] if bias[label] >= MIN_REPORTED_BIAS]
    if favoured:
        biases = ", ".join(f"{card.labels[label]} ({bias[label]:+.1f})" for label in favoured)
        lines.append(f"Largest class biases before correction, in logits: {biases}.")
    if pool_count:
        lines += _describe_pool_predictions(card, on_pool)
    if skipped_count:
        lines.append(f"Unreadable images skipped: {skipped_count}; see the table skipped_images.")
    if model.detector is None:
        lines.append("There are too few images to fit the out-of-distribution detector; none is flagged as unknown.")
    return lines


def format_accuracy(accuracy: HeldOutAccuracy, class_count: int, *, from_checkpoint: bool) -> str:
    image_count = len(accuracy.true_labels)
    if accuracy.cross_validated:
        method = f"by cross-validation on {image_count:,} labelled images"
    else:
        method = f"on {image_count:,} test images"
    covered_count = len(np.unique(accuracy.true_labels))
    if covered_count < class_count:
        method += f" of {covered_count:,} of the {class_count:,} classes"

    corrected = _format_estimate(accuracy.corrected)
    original = _format_estimate(accuracy.original)
    text = f"Accuracy: {corrected}, and {original} before correction, {method}."
    if accuracy.weighted:
        text += " They are reweighted to match the confidence distribution of all images."
    elif accuracy.cross_validated:
        text += " This is an underestimate if they are the low-confidence images that `nerp review` selected."
    if from_checkpoint:
        text += " This is an overestimate if the checkpoint was tuned on them."
    return text


def format_missing_accuracy(labelled_count: int, may_hold_out: bool) -> str:
    if not labelled_count:
        return "Accuracy is unknown, since no image is labelled; `nerp review` selects images to label."
    if not may_hold_out:
        return "Accuracy is unknown, since every labelled image is a shot; lower --shots, or add a test split."
    return "Accuracy is unknown, since cross-validation needs two labelled images of a class."


def _describe_corrector(card: ModelCard, labelled_count: int, pool_count: int) -> str:
    name = CORRECTOR_DISPLAY_NAMES.get(card.corrector, f"the {card.corrector} corrector")
    if card.corrector == "none":
        return "Fitted no corrector."
    if card.evidence == "fixed":
        return f"Configured {name} with fixed thresholds."
    counts = []
    if labelled_count and card.evidence != "none":
        counts.append(f"{labelled_count:,} labelled")
    if pool_count and card.evidence == "pool":
        counts.append(f"{pool_count:,} unlabelled")
    if not counts:
        return f"Fitted {name} on the class names only."
    return f"Fitted {name} on {' and '.join(counts)} images."


def _describe_class_balance(head: Pool, class_balance: str) -> str:
    if head.balance_confidence < MIN_REPORTED_BALANCE_CONFIDENCE:
        if class_balance != "unknown":
            return "Too few pool images remain to apply --class-balance."
        return (
            "The pool's class balance is unknown, so the correction is conservative; --class-balance even or FILE, "
            "or labels of every class that show an even pool, would also remove the prompts' bias."
        )
    if class_balance == "unknown":
        return "The labels show that the pool is about even, so the prompts' bias was removed."
    source = "even" if class_balance == "even" else f"that of {class_balance}"
    return f"The pool's class balance was specified as {source}, so the prompts' bias was removed."


def _describe_pool_predictions(card: ModelCard, on_pool: Predictions) -> list[str]:
    [corrected] = on_pool.labels
    lines = [
        f"Predicted classes in the pool: {_format_class_counts(card, corrected)}.",
        f"The correction changes {np.mean(corrected != on_pool.original):.1%} of the pool's predictions.",
    ]
    if 0 < card.base_class_count < len(card.labels):
        before = np.mean(on_pool.original < card.base_class_count)
        after = np.mean(corrected < card.base_class_count)
        lines.append(f"Base classes are {before:.1%} of the predictions before correction, and {after:.1%} after.")
    return lines


def _format_estimate(estimate: AccuracyEstimate) -> str:
    return f"{estimate.percent:.1f}% (95% interval {estimate.low:.1f} to {estimate.high:.1f})"


def _format_class_counts(card: ModelCard, labels: Ints) -> str:
    """List the classes by their count in `labels`, descending. The middle of a long list is elided."""
    counts = np.bincount(labels, minlength=len(card.labels))
    items = [f"{card.labels[label]} {counts[label]:,}" for label in np.argsort(-counts, kind="stable")]
    elided_count = len(items) - MAX_DISPLAYED_CLASSES
    if elided_count > 1:
        half = MAX_DISPLAYED_CLASSES // 2
        items[half:-half] = [f"({elided_count:,} more)"]
    return ", ".join(items)
