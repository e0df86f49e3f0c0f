"""The commands that read results start without the heavy libraries."""

import os
import re

import pytest

from support.system import run_nerp


@pytest.mark.parametrize("arguments", [["--help"], ["sql", "FROM results"], ["report"]])
def test_result_commands_import_neither_torch_nor_prefect(load_run, arguments):
    settings = {"NERP_WORKSPACE": str(load_run().workspace.root), "PYTHONPROFILEIMPORTTIME": "1"}
    process = run_nerp(*arguments, env=os.environ | settings)
    imported = set(re.findall(r"\| +(\w+)", process.stderr))
    assert process.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "prefect"}
