import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from nerp.cli.commands import app
from nerp.config.options import FitOptions, RunOptions
from nerp.config.signatures import get_public_fields


def parse_help(*command):
    """Return the names that the help of `command` lists under each heading."""
    result = CliRunner().invoke(app, [*command, "--help"])
    assert result.exit_code == 0
    sections = re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", result.output, re.MULTILINE)
    return {heading: re.findall(r"^  (\S+)", body, re.MULTILINE) for heading, body in sections}


def test_help_lists_every_command_once():
    sections = parse_help()
    del sections["Options"]
    names = [name for section in sections.values() for name in section]
    assert names[:2] == ["demo", "run"]
    assert sorted(names) == sorted(get_command(app).commands)


@pytest.mark.parametrize(("command", "options_class"), [("fit", FitOptions), ("run", RunOptions)])
def test_help_groups_every_option(command, options_class):
    sections = parse_help(command)
    assert sections["Backbone"] == ["--backbone", "--pretrained"]
    assert max(len(flags) for flags in sections.values()) <= 8
    flags = [flag for heading in sections.keys() - {"Arguments", "Options"} for flag in sections[heading]]
    assert sorted(flags) == sorted(f"--{name.replace('_', '-')}" for name in get_public_fields(options_class))
