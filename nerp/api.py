"""`nerp.fit`: the fit flow as a Python function."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

from nerp.config.options import NeutralContext, Precision, PriorOption, TunerName
from nerp.utils.formatting import CONTROL_CHARACTERS

if TYPE_CHECKING:
    from nerp.classifier.classifier import Classifier
    from nerp.classifier.corrector_selection import FitResult

type StrPath = str | os.PathLike[str]


def fit(
    out: StrPath | None = None,
    *,
    # Data
    train: StrPath | Sequence[StrPath] | None = None,
    classes: StrPath | None = None,
    pool: StrPath | None = None,
    pool_size: int | None = None,
    class_balance: StrPath | None = None,
    shots: int | None = None,
    validation: int | None = None,
    seed: int | None = None,
    # Backbone
    backbone: str | None = None,
    pretrained: str | None = None,
    device: str | None = None,
    precision: Literal["auto"] | Precision | None = None,
    # Tuning
    tuner: TunerName | None = None,
    checkpoint: str | None = None,
    epochs: int | None = None,
    template: str | None = None,
    set: str | Sequence[str] | dict[str, Any] | None = None,
    # Correction
    corrector: str | None = None,
    neutral_prompt: str | None = None,
    neutral_context: NeutralContext | None = None,
    mean_image: StrPath | None = None,
    prior: PriorOption | None = None,
    text_prior: PriorOption | None = None,
    image_prior: PriorOption | None = None,
    tau: float | None = None,
    delta: float | None = None,
    min_entropy: float | None = None,
    max_confidence: float | None = None,
    rule: Literal["or", "and"] | None = None,
    # Confusion graph
    graph: str | None = None,
    pairs: StrPath | None = None,
    graph_source: Literal["auto", "llm", "embedding"] | None = None,
    neighbours: int | None = None,
    domain: str | None = None,
    # LLM
    llm_url: str | None = None,
    llm_model: str | None = None,
    llm_concurrency: int | None = None,
    llm_timeout: float | None = None,
    llm_retries: int | None = None,
    llm_max_tokens: int | None = None,
    vllm_env: StrPath | None = None,
    vllm_tensor_parallel: int | None = None,
    vllm_quantization: str | None = None,
    vllm_memory_share: float | None = None,
    vllm_args: str | None = None,
    # Workspace
    workspace: StrPath | None = None,
    config: StrPath | None = None,
    datasets: Mapping[str, Mapping[str, Any]] | None = None,
) -> "Classifier":
    """Fit a classifier, as `nerp fit` does, and print its summary to standard error.

    >>> classifier = nerp.fit(train="labelled", classes="classes.txt", pool="unlabelled")

    Each keyword is the option of the same name in `nerp fit --help`. One that is None takes its value from its
    NERP_* variable, from `nerp.toml`, or else from the command's default.

    Args:
        out: The model directory to write. By default none is written.
        train: Labelled images: class directories, a manifest or a Parquet file, or a list of these.
        classes: A class list as text, CSV or JSON.
        pool: Unlabelled images: a directory, a manifest or a Parquet file.
        class_balance: "unknown", "even", or a CSV or JSON file of each class's expected fraction of the pool.
        datasets: Settings by dataset name, as in the `[datasets.NAME]` tables of `nerp.toml`.
    """
    overrides = dict(locals())  # must be the first statement
    del overrides["out"]
    from nerp.classifier.classifier import Classifier

    with TemporaryDirectory(prefix="nerp-") as temporary_directory:
        result = run_fit(Path(out or temporary_directory), overrides)
        for note in result.notes:
            print(note.translate(CONTROL_CHARACTERS), file=sys.stderr)
        load_options = {name: overrides[name] for name in ("workspace", "config", "device", "precision")}
        return Classifier.load(result.model_directory, **load_options)


def run_fit(out: Path, overrides: Mapping[str, Any]) -> "FitResult":
    """Run the fit flow with the options in `overrides`, and write the model to `out`."""
    from nerp.flows.execution.launch import run_flow
    from nerp.flows.fit import fit_classifier

    return run_flow(fit_classifier, out=out, **overrides)
