"""The commands that fit a classifier and predict with it."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

from nerp.cli.flags import make_cli_option
from nerp.config.options import DEFAULT_UNKNOWN_RATE, EncoderOptions, FitOptions, SavedModelOptions
from nerp.config.signatures import expand_options
from nerp.errors import NerpError
from nerp.utils.files import write_atomically
from nerp.utils.formatting import CONTROL_CHARACTERS

if TYPE_CHECKING:
    from nerp.classifier.classifier import Prediction

logger = logging.getLogger(__name__)

app = typer.Typer()

MAX_LOW_LATENCY_FILES = 8  # importing torch takes several times as long as encoding these

OutputFormat = Literal["csv", "jsonl", "parquet"]


@app.command()
@expand_options(FitOptions, make_cli_option)
def fit(out: Annotated[Path, typer.Option(help="The model directory to write.")], **overrides: Any) -> None:
    """Fit a classifier on any combination of labelled images, class names and unlabelled images."""
    from nerp.api import run_fit

    result = run_fit(out, overrides)
    for note in result.notes:
        print(note.translate(CONTROL_CHARACTERS))
    print(f"The model is in {result.model_directory}; use it with `nerp predict`.")


@app.command()
@expand_options(SavedModelOptions, make_cli_option)
def predict(
    model: Annotated[Path, typer.Argument(help="A model directory that `nerp fit` wrote.")],
    images: Annotated[list[Path], typer.Argument(help="Image files, directories, manifests or Parquet files.")],
    output_format: Annotated[
        OutputFormat | None, typer.Option("--format", help="Default: the suffix of --out, or csv.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A file to write instead of standard output.")] = None,
    top_k: Annotated[int, typer.Option(min=1, help="The number of labels to output for each image.")] = 1,
    unknown_rate: Annotated[
        float, typer.Option(help="The fraction of in-distribution images that may be flagged as unknown.")
    ] = DEFAULT_UNKNOWN_RATE,
    **overrides: Any,
) -> None:
    """Classify images with a fitted model, and output each label before and after correction."""
    output_format = _resolve_output_format(output_format, out, images)
    for path in (model, *images):
        if not path.exists() and not path.is_symlink():
            raise NerpError(f"{path} does not exist.")
    from nerp.classifier.classifier import Classifier
    from nerp.classifier.prediction_writer import write_predictions

    classifier = Classifier.from_options(
        model,
        EncoderOptions.load(**overrides),
        unknown_rate=unknown_rate,
        backbone=overrides.get("backbone"),
        pretrained=overrides.get("pretrained"),
        low_latency=_is_small_request(images),
    )
    top_k = min(top_k, len(classifier.labels))
    predictions = _report_progress(classifier.stream_inputs(classifier.iter_inputs(images), top_k=top_k))
    if out is None:
        write_predictions(predictions, output_format, sys.stdout.buffer, top_k)
        return
    with write_atomically(out) as temporary_path, temporary_path.open("wb") as file:
        write_predictions(predictions, output_format, file, top_k)


def _resolve_output_format(output_format: OutputFormat | None, out: Path | None, images: list[Path]) -> OutputFormat:
    """Validate the destination `out`, and return `output_format` or the default for that destination."""
    from nerp.data.unlabelled import check_output_is_not_input

    if out is None:
        if output_format == "parquet" and sys.stdout.isatty():
            raise NerpError("--format parquet cannot be written to a terminal; pass --out FILE.parquet.")
        return output_format or "csv"
    suffix: Any = out.suffix.lstrip(".").lower()
    if suffix not in get_args(OutputFormat):
        raise NerpError(f"--out must be a .csv, .jsonl or .parquet file, got {out}.")
    check_output_is_not_input(out, images)
    return output_format or suffix


def _is_small_request(paths: list[Path]) -> bool:
    from nerp.data.file_listing import IMAGE_SUFFIXES

    if len(paths) > MAX_LOW_LATENCY_FILES:
        return False
    return all(path.suffix.lower() in IMAGE_SUFFIXES and path.is_file() for path in paths)


def _report_progress(predictions: Iterator["Prediction"]) -> Iterator["Prediction"]:
    """Yield `predictions` under a progress bar, and then report the unreadable images."""
    from tqdm import tqdm

    from nerp.pipeline.progress import get_refresh_seconds

    image_count = 0
    error_count = 0
    for prediction in tqdm(
        predictions, "Classifying", unit="", mininterval=get_refresh_seconds(), delay=3, smoothing=0
    ):
        image_count += 1
        error_count += prediction.error is not None
        yield prediction
    if error_count == image_count:
        raise NerpError(f"None of {image_count:,} images can be read; {prediction.path} is one: {prediction.error}.")
    if error_count:
        logger.warning("%d of %d images cannot be read; see the error column.", error_count, image_count)
