"""The command that serves the Prefect deployments."""

import signal
from contextlib import suppress
from typing import Annotated, Any

import typer

from nerp.cli.flags import make_cli_option
from nerp.cli.workspaces import open_workspace
from nerp.config.options import Options
from nerp.config.signatures import expand_options

app = typer.Typer()


@app.command("serve")
@expand_options(Options, make_cli_option)
def serve_flows(
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: PREFECT_API_URL, or 4200.")] = None,
    **overrides: Any,
) -> None:
    """Start a Prefect server, a worker and the deployments, until Ctrl-C."""
    from nerp.flows.execution.deploy import serve_deployments

    workspace = open_workspace(Options.load(**overrides))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        serve_deployments(workspace, port)
