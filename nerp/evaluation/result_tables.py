"""One model's results on one dataset and seed, as rows of the DuckDB tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from nerp.correctors.base import FittedCorrector
from nerp.correctors.nerp.calibration import TAUS
from nerp.correctors.nerp.candidates import DELTAS
from nerp.correctors.nerp.corrector import Nerp
from nerp.correctors.nerp.edges import compute_prior_gaps, get_endpoints
from nerp.correctors.nerp.priors import Priors
from nerp.data.dataset import Dataset, HashedImages
from nerp.data.file_listing import escape_path
from nerp.data.protocols import Scope
from nerp.data.readers.parquet_images import get_display_path
from nerp.evaluation.metrics import Score, score
from nerp.evaluation.predictions import Predictions
from nerp.logit_head import LogitHead
from nerp.models.tuned_model import TunedModel
from nerp.store.records import concatenate_tables

NamedTables = Iterator[tuple[str, pa.Table]]  # a DuckDB table's name, and rows to append to it


@dataclass(frozen=True)
class ScopeResult:
    """The correctors that were fitted for one scope, and their predictions on its test images, if any."""

    scope: Scope
    head: LogitHead
    priors: Priors
    fitted: Sequence[FittedCorrector]
    images: HashedImages | None = None
    predictions: Predictions | None = None


def build_result_tables(
    dataset: Dataset,
    seed: int,
    model: TunedModel,
    results: Sequence[ScopeResult],
    skipped: Mapping[str, str],
    provenance: Mapping[str, str],
) -> dict[str, pa.Table]:
    """Convert `results` to tables, by table name.

    `skipped` maps the unreadable images that affect every corrector to their errors. `provenance` contains additional
    columns of `scores`.
    """
    tables = _iter_tables(dataset, model, results, skipped, provenance)
    return group_by_table(tables, dataset=dataset.name, tuner=model.method, seed=seed)


def group_by_table(named_tables: NamedTables, **constants: Any) -> dict[str, pa.Table]:
    """Concatenate the `named_tables` that have the same name, with `constants` as leading columns."""
    groups = defaultdict(list)
    for name, table in named_tables:
        groups[name].append(prepend_columns(table, **constants))
    return {name: concatenate_tables(tables) for name, tables in groups.items()}


def prepend_columns(table: pa.Table, **constants: Any) -> pa.Table:
    """Return `table` with one leading constant column for each of `constants`."""
    for index, (name, value) in enumerate(constants.items()):
        table = table.add_column(index, name, pa.repeat(value, len(table)))
    return table


def _iter_tables(
    dataset: Dataset,
    model: TunedModel,
    results: Sequence[ScopeResult],
    skipped: Mapping[str, str],
    provenance: Mapping[str, str],
) -> NamedTables:
    yield "models", _make_row(file=model.file, recipe=model.recipe.model_dump_json())
    correctors = results[-1].fitted
    unreadable = dict(skipped)
    for fitted in correctors:
        unreadable.update(fitted.skipped)
    if unreadable:
        columns = {"path": list(map(get_display_path, unreadable)), "reason": list(map(str, unreadable.values()))}
        yield "skipped_images", pa.table(columns)

    scores_by_scope: dict[str, list[Score]] = {}
    for result in results:
        scope = result.scope
        class_names = pa.array(dataset.unique_class_names[scope.columns])
        tables = [("priors", _build_priors_table(result, class_names, has_residual=model.has_residual))]
        for fitted in result.fitted:
            tables += _iter_calibration_tables(fitted, class_names, provenance)
        if result.images is not None and result.predictions is not None:
            predictions = result.predictions
            true_labels = result.images.labels - scope.start
            scores = [score(labels, predictions.original, true_labels) for labels in predictions.labels]
            scores_by_scope[scope.name] = scores
            image_columns = {
                "path": pa.array(map(get_display_path, result.images.paths), pa.string()),
                "true_label": class_names.take(true_labels),
                "original_label": class_names.take(predictions.original),
            }
            tables += _iter_prediction_tables(result.fitted, image_columns, predictions, scores, class_names)
        for name, table in tables:
            yield name, prepend_columns(table, scope=scope.name)

    if not scores_by_scope:
        return
    for index, fitted in enumerate(correctors):
        accuracies = {
            "accuracy" if scope_name == "all" else scope_name: scores[index].accuracy
            for scope_name, scores in scores_by_scope.items()
        }
        overall_score = scores_by_scope["all"][index]
        row = _make_row(
            folder=None if dataset.is_standard else escape_path(str(dataset.path)),
            corrector=fitted.name,
            evidence=fitted.evidence,
            ablation=fitted.corrector.ablation,
            class_balance="even" if fitted.has_known_balance else "unknown",
            **accuracies,
            test_images=overall_score.image_count,
            flips=overall_score.flips,
            skipped=len({*skipped, *fitted.skipped}),
            **provenance,
        )
        yield "scores", row


def _build_priors_table(result: ScopeResult, class_names: pa.Array, *, has_residual: bool) -> pa.Table:
    priors = asdict(result.priors)
    if not has_residual:
        del priors["text_residual"], priors["image_residual"]
    return pa.table({"label": range(result.scope.start, result.scope.stop), "class_name": class_names, **priors})


def _iter_prediction_tables(
    correctors: Sequence[FittedCorrector],
    image_columns: dict[str, pa.Array],
    predictions: Predictions,
    scores: Sequence[Score],
    class_names: pa.Array,
) -> NamedTables:
    """Yield every image's label under the first NeRP, and the labels that each of `correctors` changed."""
    nerp_index = next(index for index, fitted in enumerate(correctors) if isinstance(fitted.corrector, Nerp))
    yield "predictions", pa.table(image_columns | {"label": class_names.take(predictions.labels[nerp_index])})

    for fitted, labels, margins, result in zip(
        correctors, predictions.labels, predictions.margins, scores, strict=True
    ):
        if fitted.corrector.ablation or fitted.name == "none":
            continue
        key_columns = {"corrector": fitted.name, "evidence": fitted.evidence}
        counts = {"images": result.image_count, "flips": result.flips, "fixed": result.fixed, "broken": result.broken}
        yield "changes", _make_row(**key_columns, **counts)
        changed = np.flatnonzero(labels != predictions.original)
        if len(changed):
            prior = fitted.corrector.prior
            columns = {name: column.take(changed) for name, column in image_columns.items()}
            columns["label"] = class_names.take(labels[changed])
            columns["margin"] = margins[changed]
            columns["prior_gap"] = (prior[predictions.original[changed]] - prior[labels[changed]]).astype(np.float32)
            yield "flips", prepend_columns(pa.table(columns), **key_columns)


def _iter_calibration_tables(
    fitted: FittedCorrector, class_names: pa.Array, provenance: Mapping[str, str]
) -> NamedTables:
    """Yield the calibration of `fitted` if it is NeRP, with its edges and its grid unless it is an ablation."""
    nerp = fitted.corrector
    if not isinstance(nerp, Nerp):
        return
    calibration = nerp.calibration
    enabled_edges = np.flatnonzero(nerp.find_enabled_edges())
    wins = np.zeros(1) if calibration.wins is None else calibration.wins
    losses = np.zeros(1) if calibration.losses is None else calibration.losses
    row = _make_row(
        evidence=fitted.evidence,
        ablation=nerp.ablation,
        tau=calibration.tau,
        intercept=calibration.intercept,
        text_form=calibration.text_prior_type,
        image_form=calibration.image_prior_type,
        images=calibration.image_count,
        support=calibration.z_score,
        reason=calibration.reason,
        delta=float(np.max(calibration.delta)),
        min_entropy=nerp.min_entropy,
        max_confidence=nerp.max_confidence,
        rule=nerp.rule,
        edges=len(enabled_edges),
        wins=round(wins.sum()),
        losses=round(losses.sum()),
        edges_blocked=int(nerp.find_blocked_edges().sum()),
        edges_against_prior=int((compute_prior_gaps(nerp.prior, nerp.pairs)[enabled_edges] < 0).sum()),
    )
    yield "calibrations", row
    if nerp.ablation:
        return

    if len(enabled_edges):
        sources, targets = get_endpoints(nerp.pairs)
        columns = {
            "from_class": class_names.take(sources[enabled_edges]),
            "to_class": class_names.take(targets[enabled_edges]),
            "source": np.where(nerp.find_added_edges()[enabled_edges], "evidence", provenance["graph_source"]),
            "delta": np.broadcast_to(nerp.delta, nerp.pairs.shape).ravel()[enabled_edges],
        }
        if np.ndim(calibration.delta):  # the counts of a shared δ may refer to the base classes' edges
            columns |= {"wins": wins[enabled_edges], "losses": losses[enabled_edges]}
        yield "calibration_edges", prepend_columns(pa.table(columns), evidence=fitted.evidence)
    if calibration.surface is not None:
        columns = {
            "tau": TAUS.repeat(len(DELTAS)),
            "delta": np.tile(DELTAS, len(TAUS)),
            "wins": calibration.surface[0].ravel(),
            "losses": calibration.surface[1].ravel(),
        }
        yield "calibration_surface", prepend_columns(pa.table(columns), evidence=fitted.evidence)


def _make_row(**values: Any) -> pa.Table:
    return pa.Table.from_pylist([values])
