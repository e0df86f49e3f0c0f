import subprocess

import pytest

from nerp.errors import NerpError
from nerp.graph.llm import vllm


def test_install_uses_pinned_version_and_reports_failure(tmp_path, monkeypatch):
    commands = []

    def fail_in_pip(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, "pip" in command)

    monkeypatch.setattr(subprocess, "run", fail_in_pip)
    with pytest.raises(NerpError, match="Could not install"):
        vllm.install_vllm(tmp_path / "env")
    assert commands[-1][0] == str(tmp_path / "env/bin/python")
    assert commands[-1][-1].startswith("vllm==")
