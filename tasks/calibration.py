"""Fit the correctors. None receives a test label."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace

from nerp.config.options import RunOptions, TuningOptions
from nerp.correctors import CORRECTORS
from nerp.correctors.base import Corrector, Evidence, FitData, FittedCorrector, get_corrector_class
from nerp.correctors.nerp.corrector import Nerp
from nerp.correctors.nerp.priors import PriorType
from nerp.models.tuned_model import TunedModel
from nerp.pipeline.context import RunContext
from nerp.tasks.caching import cached_task


def create_corrector(name: str, options: TuningOptions, model: TunedModel) -> Corrector:
    """Create the corrector `name` with its default parameters. Only NeRP takes its parameters from `options`."""
    corrector = get_corrector_class(name)()
    if not isinstance(corrector, Nerp):
        return corrector
    can_select_residual = model.has_residual and not options.thresholds
    auto_types: tuple[PriorType, ...] = ("plain", "residual") if can_select_residual else ("plain",)
    text_type, image_type = options.prior_types
    return Nerp(
        auto_types if text_type == "auto" else (text_type,),
        auto_types if image_type == "auto" else (image_type,),
        options.thresholds,
        options.min_entropy,
        options.max_confidence,
        options.rule,
        isinstance(options, RunOptions) and options.calibration == "paper",
    )


def iter_candidates(
    options: RunOptions, model: TunedModel, available: Mapping[Evidence, FitData]
) -> Iterator[tuple[str, Corrector, FitData]]:
    """Yield each registered corrector with each kind of `available` evidence that it uses: one for each result row."""
    for name in CORRECTORS:
        corrector = create_corrector(name, options, model)
        ablations = corrector.create_ablations(tuned=model.has_residual) if options.ablations else ()
        for variant in (corrector, *ablations):
            for data in variant.select_fit_data(available):
                yield name, variant, data


def calibrate_corrector(context: RunContext, name: str, corrector: Corrector, data: FitData) -> FittedCorrector:
    # Without images, fitting is faster than a cache lookup.
    fitted = copy(corrector).fit(data) if data.evidence == "none" else fit_corrector(context, corrector, data)
    return FittedCorrector(name, data.evidence, fitted, data.features.skipped, data.class_fractions is not None)


def _make_cache_key(context: RunContext, corrector: Corrector, data: FitData) -> object:
    teacher = corrector.create_teacher(data)
    teacher_key = _make_cache_key(context, teacher, data) if teacher else None
    return corrector, teacher_key, corrector.get_cache_inputs(data)


@cached_task(2, key=_make_cache_key)
def fit_corrector(context: RunContext, corrector: Corrector, data: FitData) -> Corrector:
    if teacher := corrector.create_teacher(data):
        data = replace(data, teacher=fit_corrector(context, teacher, data))
    return copy(corrector).fit(data)
