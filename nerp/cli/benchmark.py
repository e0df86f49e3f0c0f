"""The commands that run the paper's benchmark and prepare its inputs."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nerp.cli import output
from nerp.cli.flags import make_cli_option
from nerp.cli.workspaces import open_workspace, refresh_database_paths
from nerp.config.options import DataOptions, EncoderOptions, RunOptions
from nerp.config.signatures import expand_options
from nerp.utils.formatting import CONTROL_CHARACTERS

app = typer.Typer()


@app.command("demo")
@expand_options(EncoderOptions, make_cli_option)
def run_demo(**overrides: Any) -> None:
    """Tune CoOp on a bundled sample of Fashion-MNIST, and evaluate it; by default on ViT-B/32."""
    from nerp.data import demo

    options = EncoderOptions.load(**overrides)
    directory = demo.unpack_sample_dataset(open_workspace(options).cache)
    if not options.model_fields_set & {"backbone", "pretrained"}:
        overrides["backbone"] = demo.BACKBONE
    _evaluate_and_print([str(directory)], demo.SETTINGS | overrides, all_correctors=True)
    workspace_flag = f" --workspace {shlex.quote(str(overrides['workspace']))}" if overrides["workspace"] else ""
    print(f'Next: nerp sql "FROM results"{workspace_flag}')


@app.command("run")
@expand_options(RunOptions, make_cli_option)
def run_benchmark(
    datasets: Annotated[list[str], typer.Argument(help="Standard names, directories, manifests, or `all`.")],
    **overrides: Any,
) -> None:
    """Tune a model, fit each corrector, and record their accuracies."""
    _evaluate_and_print(datasets, overrides, all_correctors=False)


@app.command("datasets")
@expand_options(DataOptions, make_cli_option)
def list_datasets(**overrides: Any) -> None:
    """List the standard datasets in the data root, and where to download the missing ones."""
    from nerp.data.catalog import INDEX_FILES_URL, inspect_data_root

    options = DataOptions.load(**overrides)
    refresh_database_paths(options)
    entries = inspect_data_root(options.data_root)
    output.print_table(("dataset", "status", "details"), entries)
    if any(status != "ready" for _, status, _ in entries):
        print(f"\nThe split and class-name files are linked from {INDEX_FILES_URL}")


@app.command("import-settings")
@expand_options(DataOptions, make_cli_option)
def import_paper_settings(
    clone: Annotated[Path, typer.Argument(help="Your clone of the NeRP authors' repository. None of it is executed.")],
    tuner: Annotated[Literal["cocoop", "mma", "mmrl", "promptsrc"], typer.Option(help="Whose settings to import.")],
    out: Annotated[Path, typer.Option(help="The directory to write nerp.toml, the pairs and the mean images to.")],
    **overrides: Any,
) -> None:
    """Import the NeRP authors' thresholds, gates, pairs, mean images and recipes."""
    from nerp.evaluation.paper_settings.importer import import_settings

    notes = import_settings(clone.expanduser(), tuner, out.expanduser(), DataOptions.load(**overrides).data_root)
    print("\n".join(note.translate(CONTROL_CHARACTERS) for note in notes))


def _evaluate_and_print(datasets: list[str], overrides: dict[str, Any], *, all_correctors: bool) -> None:
    from nerp.evaluation.summary import RunFailedError
    from nerp.evaluation.table_format import format_report
    from nerp.flows.evaluate import evaluate_datasets
    from nerp.flows.execution.launch import run_flow

    try:
        report = run_flow(evaluate_datasets, datasets=datasets, **overrides)
    except RunFailedError as error:
        print("\n".join(format_report(error.report, all_correctors=all_correctors)))
        raise
    print("\n".join(format_report(report, all_correctors=all_correctors)))
