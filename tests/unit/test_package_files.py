"""Git turns links into text files on some systems, so the package contains copies instead."""

import tomllib

from nerp.graph.llm.vllm import REQUIREMENT
from support.system import PROJECT


def test_package_contains_no_symlink():
    files = [path for package in ("nerp", "flows", "tasks", "prompts") for path in (PROJECT / package).rglob("*")]
    assert [path for path in files if path.is_symlink()] == []


def test_packaged_copies_match_originals():
    assert (PROJECT / "flows/prefect.yaml").read_text() == (PROJECT / "prefect.yaml").read_text()
    assert tomllib.loads((PROJECT / "pyproject.toml").read_text())["tool"]["nerp"] == {"vllm": REQUIREMENT}
