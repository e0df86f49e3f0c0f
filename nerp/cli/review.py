"""The `nerp review` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nerp.cli.flags import make_cli_option
from nerp.config.options import SavedModelOptions
from nerp.config.signatures import expand_options
from nerp.errors import NerpError

app = typer.Typer()

MAX_COUNT = 2000


@app.command()
@expand_options(SavedModelOptions, make_cli_option)
def review(
    model: Annotated[Path, typer.Argument(help="A model directory from `nerp fit`.")],
    out: Annotated[Path, typer.Option(help="The .csv file to write. The page has the same name, with .html.")],
    pool: Annotated[Path | None, typer.Option(help="Unlabelled images to select from.")] = None,
    train: Annotated[list[Path] | None, typer.Option(help="Labelled images to check, as for `nerp fit`.")] = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_COUNT,
            help="The maximum number of images to label, and of label errors. Default: two per class, at least 20.",
        ),
    ] = None,
    classes: Annotated[Path | None, typer.Option(help="A class list that maps the labels of --train to names.")] = None,
    features: Annotated[Path | None, typer.Option(help="The images' features from `nerp encode`.")] = None,
    **overrides: Any,
) -> None:
    """List the most informative pool images to label and the probable label errors, as a CSV and an HTML page."""
    from nerp.data.unlabelled import check_output_is_not_input

    train = train or []
    input_paths = [pool, *train] if pool else train
    if not input_paths:
        raise NerpError("Specify unlabelled images with --pool, labelled images with --train, or both.")
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise NerpError(f"--out must be a .csv file, got {out}.")
    for path in (model, features, *input_paths):
        if path and not path.exists():
            raise NerpError(f"{path} does not exist.")
    check_output_is_not_input(out, input_paths)
    from nerp.classifier.classifier import Classifier
    from nerp.classifier.review.output import check_replaceable, get_manifest_name, write_review
    from nerp.classifier.review.review import select_review_items

    check_replaceable(out)
    classifier = Classifier.load(model, **overrides)
    count = count or min(max(20, 2 * len(classifier.labels)), MAX_COUNT)
    items = select_review_items(classifier, pool, train, count, classes_file=classes, features_file=features)
    page_path = write_review(items, classifier.labels, out)
    error_count = sum(item.label is not None for item in items)
    print(f"Wrote {len(items) - error_count:,} images to label and {error_count:,} probable label errors to {out}.")
    print(f"Open {page_path} to review them.")
    print(f"It saves {get_manifest_name(out)}; pass that file to `nerp fit` as the last --train.")
