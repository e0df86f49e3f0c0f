"""The command that writes image features to Parquet."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from nerp.cli.flags import make_cli_option
from nerp.cli.workspaces import open_workspace, refresh_database_paths
from nerp.config.options import ClusterOptions
from nerp.config.signatures import expand_options
from nerp.errors import NerpError

logger = logging.getLogger(__name__)

app = typer.Typer()


@app.command("encode")
@expand_options(ClusterOptions, make_cli_option)
def encode_images(
    images: Annotated[list[Path], typer.Argument(help="Image files, directories, manifests or Parquet files.")],
    out: Annotated[Path, typer.Option(help="The Parquet file to write, with the columns path and embedding.")],
    **overrides: Any,
) -> None:
    """Write the backbone's unit-length features of images to Parquet."""
    from nerp.data.file_listing import escape_path
    from nerp.data.readers.parquet_images import get_display_path
    from nerp.data.unlabelled import check_output_is_not_input

    options = ClusterOptions.load(**overrides)
    if out.suffix != ".parquet" or out.is_dir():  # this also prevents a typo from overwriting an image
        raise NerpError(f"--out must be a .parquet file, got {out}.")
    check_output_is_not_input(out, images)
    if options.scheduler:
        from nerp.flows.encode import encode_on_cluster
        from nerp.flows.execution.launch import run_flow

        refresh_database_paths(options)
        image_count, skipped = run_flow(encode_on_cluster, images=images, out=out, **overrides)
    else:
        image_count, skipped = _encode_locally(options, images, out)
    for path, reason in skipped.items():
        logger.warning("Skipped %s: %s", get_display_path(path), reason)
    print(f"Wrote the features of {image_count - len(skipped):,} images to {escape_path(str(out))}")


def _encode_locally(options: ClusterOptions, images: list[Path], out: Path) -> tuple[int, dict[str, str]]:
    """Write the features of `images` to `out`. Return the image count, and the reason for each skipped file."""
    from nerp.data.dataset import find_images

    split = find_images(images, options.workspace / "cache")
    from nerp.backbones.loading.resolve import resolve_backbone
    from nerp.pipeline.context import RunContext
    from nerp.pipeline.feature_cache import write_features_to_parquet

    backbone = resolve_backbone(open_workspace(options), options.backbone, options.pretrained)
    return len(split), write_features_to_parquet(RunContext(options), backbone, split, out)
