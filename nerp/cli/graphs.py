"""The commands that build and edit confusion graphs, and install their LLM server."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nerp.cli import output
from nerp.cli.flags import GroupedHelpCommand, make_cli_option
from nerp.cli.workspaces import open_existing_workspace, open_workspace
from nerp.config.options import GraphOptions, Options, VllmOptions
from nerp.config.signatures import expand_options

app = typer.Typer()
llm_app = typer.Typer(help="Manage the vLLM server that nerp starts.", no_args_is_help=True)


@app.command("graph")
@expand_options(GraphOptions, make_cli_option)
def build_graph(
    classes_file: Annotated[Path, typer.Argument(help="A class name on each line, or a JSON list.")],
    name: Annotated[str, typer.Option(help="The name of the graph in the workspace.")],
    pairs: Annotated[Path | None, typer.Option(help="Import your own pairs from JSON or CSV instead.")] = None,
    **overrides: Any,
) -> None:
    """Build a graph of confusable classes, or refresh it after its class list changed."""
    from nerp.flows.execution.launch import run_flow
    from nerp.flows.graphs import update_graphs

    workspace = open_workspace(GraphOptions.load(**overrides))
    (change,) = run_flow(update_graphs, name=name, classes_file=classes_file, pairs=pairs, **overrides)
    output.print_graph_change(change)
    print(f"{name} has {len(change.graph.edges):,} edges, in the table graph_edges of {workspace.database}")


@app.command("edge")
@expand_options(Options, make_cli_option)
def edit_edge(
    action: Annotated[Literal["pin", "ban", "clear"], typer.Argument(help="clear undoes a pin or a ban.")],
    name: Annotated[str, typer.Argument(help="The graph, such as `birds` or `eurosat/novel`.")],
    class_a: str,
    class_b: str,
    **overrides: Any,
) -> None:
    """Include an edge in a graph, or exclude it, through every refresh."""
    from nerp.graph import versions
    from nerp.store import database

    workspace = open_existing_workspace(Options.load(**overrides))
    change = versions.edit_edge(workspace, name, action, class_a, class_b)
    database.refresh_snapshot(workspace)
    print(change.format_summary())
    output.print_graph_change(change)


@llm_app.command("install", cls=GroupedHelpCommand)
@expand_options(VllmOptions, make_cli_option)
def install_vllm(**overrides: Any) -> None:
    """Install vLLM in a separate virtual environment. Graphs then come from the LLM by default."""
    from nerp.graph.llm import vllm

    environment = VllmOptions.load(**overrides).vllm_env
    vllm.install_vllm(environment)
    print(f"Installed {vllm.REQUIREMENT} in {environment}")
