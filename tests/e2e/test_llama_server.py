"""A real OpenAI-compatible server with a tiny real model. This verifies the protocol, not the answers."""

import json
import shutil
from pathlib import Path

from nerp.utils import processes
from support.gguf_model import SMOLLM, write_smollm
from support.system import query_rows, run_nerp

CLASSES = ["cat", "dog", "wolf", 'a "toy" {car}', "café, small", "two\nlines", "猫"]


def test_llama_server_builds_graph(require, tmp_path):
    require(shutil.which("llama-server"), "needs llama-server on the PATH; see .ci/run")
    port = processes.find_free_port()
    command = ["llama-server", "--model", str(write_smollm(tmp_path / "model.gguf")), "--alias", SMOLLM]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--no-webui", "--ctx-size", "4096"]
    Path("classes.json").write_text(json.dumps(CLASSES))
    arguments = ("graph", "classes.json", "--name", "g", "--llm-url", f"http://127.0.0.1:{port}")

    with processes.run_service("llama-server", command, tmp_path / "server.log", {}) as server:
        server.wait_until(lambda: processes.is_healthy(f"http://127.0.0.1:{port}/health"), 120)
        default_model_result = run_nerp(*arguments)
        result = run_nerp(*arguments, "--llm-model", SMOLLM, "--llm-timeout", "300")

    assert "does not serve Qwen" in default_model_result.stderr
    assert result.returncode == 0, result.stderr
    assert query_rows("nerp-work", "SELECT count(*), sum(dropped_unknown) FROM graph_answers") == [(len(CLASSES), 0)]
    assert query_rows("nerp-work", "SELECT source, model FROM graph_versions") == [("llm", SMOLLM)]
    edges = set(query_rows("nerp-work", "SELECT class_a, class_b FROM graph_edges"))
    assert edges
    assert edges == {(b, a) for a, b in edges if a != b}
