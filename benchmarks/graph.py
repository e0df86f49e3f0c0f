"""Time the build of an LLM graph with concurrent requests, and with one request at a time.

    python benchmarks/graph.py [CLASSES_FILE] [--delay 0.2]

The server is the tests' mock, which only sleeps; no model answers. Each time is that of one
`nerp graph` command, with the class names' embeddings cached and no answer cached.
"""

import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from open_clip import IMAGENET_CLASSNAMES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.llm import MODEL, MockLlmServer
from support.system import run_nerp


def main(classes_file: Annotated[Path | None, typer.Argument()] = None, delay: float = 0.2):
    with TemporaryDirectory() as workspace, MockLlmServer(delay=delay) as server:
        if classes_file is None:
            classes_file = Path(workspace, "classes.txt")
            classes_file.write_text("\n".join(IMAGENET_CLASSNAMES))

        def time_build(name, *flags):
            shutil.rmtree(Path(workspace, "cache/answers"), ignore_errors=True)
            llm_flags = ("--llm-url", server.url, "--llm-model", MODEL)
            start = time.perf_counter()
            run_nerp("graph", classes_file, "--name", name, "--workspace", workspace, *llm_flags, *flags, check=True)
            seconds = time.perf_counter() - start
            print(f"{name:16}{len(server.pop_subjects()):6} questions{seconds:8.1f} s")
            return seconds

        time_build("new workspace")
        concurrent = time_build("concurrent")
        print(f"{time_build('one at a time', '--llm-concurrency', '1') / concurrent:.1f} times faster")


if __name__ == "__main__":
    typer.run(main)
