"""The list of commands. Each imports its heavy libraries itself, so that help and errors appear immediately."""

from typing import Any

import typer
from typer.core import TyperGroup

from nerp.cli import benchmark, cache, classifier, encode, evaluate, export, graphs, results, review, serve
from nerp.cli.flags import GroupedHelpCommand

COMMANDS_BY_HEADING = {
    "Benchmark": ("demo", "run", "datasets", "import-settings"),
    "Results": ("table", "report", "sql"),
    "Classifiers": ("fit", "predict", "evaluate", "review", "export"),
    "Confusion graphs": ("graph", "edge", "llm"),
    "Features and deployments": ("encode", "cache", "serve"),
}


class GroupedHelpGroup(TyperGroup):
    """Lists the commands under the headings of `COMMANDS_BY_HEADING`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, names in COMMANDS_BY_HEADING.items():
            with formatter.section(heading):
                formatter.write_dl([(name, self.commands[name].help) for name in names])


app = typer.Typer(
    cls=GroupedHelpGroup,
    help="Correct a tuned CLIP model's class bias with NeRP. "
    "Flags take precedence over NERP_* variables, and those over nerp.toml.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (benchmark, cache, classifier, encode, evaluate, export, graphs, results, review, serve):
    for command in module.app.registered_commands:
        command.cls = GroupedHelpCommand
    app.add_typer(module.app)
app.add_typer(graphs.llm_app, name="llm")
