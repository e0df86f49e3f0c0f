"""The command that measures and prunes the workspace's cache."""

from typing import Annotated, Any

import typer

from nerp.cli import output
from nerp.cli.flags import make_cli_option
from nerp.config.options import Options
from nerp.config.signatures import expand_options
from nerp.errors import NerpError
from nerp.store.workspace import Workspace

app = typer.Typer()


@app.command("cache")
@expand_options(Options, make_cli_option)
def manage_cache(
    prune: Annotated[bool, typer.Option("--prune", help="Delete the cached arrays that no kept run used.")] = False,
    keep: Annotated[int | None, typer.Option(min=0, help="Keep only what the latest N runs used.")] = None,
    **overrides: Any,
) -> None:
    """Show the workspace's disk usage. Results, tuned models and the LLM's answers are never pruned."""
    from rich.filesize import decimal

    from nerp.store import pruning

    root = Options.load(**overrides).workspace
    if not (root / "cache").is_dir():
        raise NerpError(f"There is no cache in {root}; pass --workspace.")
    workspace = Workspace(root)  # its database is not refreshed, since the disk may be full
    if prune:
        print(f"Freed {decimal(pruning.prune_cache(workspace, keep))}.")
        return
    error_message = None
    try:
        prunable_files = pruning.find_prunable_files(workspace, keep)
    except NerpError as error:
        prunable_files = set()
        error_message = str(error)
    usages = pruning.measure_disk_usage(workspace, prunable_files)
    rows = [(item.name, item.file_count, decimal(item.total_bytes), decimal(item.prunable_bytes)) for item in usages]
    output.print_table(("directory", "files", "size", "unneeded"), rows)
    total_size = decimal(sum(item.total_bytes for item in usages))
    prunable_size = decimal(sum(item.prunable_bytes for item in usages))
    print(f"\n{total_size} in all.", error_message or f"Adding --prune frees {prunable_size}.")
