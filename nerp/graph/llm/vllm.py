"""The managed vLLM: installed in a separate virtual environment, and running only while requests are pending."""

import logging
import os
import secrets
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from nerp.config.options import GraphOptions
from nerp.errors import NerpError
from nerp.graph.llm.vllm_command import build_serve_command
from nerp.utils import processes

logger = logging.getLogger(__name__)

REQUIREMENT = tomllib.loads(files("nerp.graph.llm").joinpath("pins.toml").read_text())["tool"]["nerp"]["vllm"]
START_TIMEOUT_SECONDS = 4 * 3600  # the first start downloads the weights


def is_installed(environment: Path) -> bool:
    return (environment / "bin" / "vllm").exists()


def install_vllm(environment: Path) -> None:
    if environment.exists() and any(environment.iterdir()) and not (environment / "pyvenv.cfg").exists():
        raise NerpError(f"{environment} contains other files; set --vllm-env to an empty directory.")
    if environment.resolve() == Path(sys.prefix).resolve():
        raise NerpError(f"--vllm-env {environment} must not be the environment that nerp is installed in.")
    python = environment / "bin" / "python"
    for command in ([sys.executable, "-m", "venv", environment], [python, "-m", "pip", "install", REQUIREMENT]):
        if subprocess.run(list(map(str, command)), stdout=sys.stderr, check=False).returncode:
            raise NerpError(f"Could not install {REQUIREMENT} in {environment}; see the output above.")


@contextmanager
def run_server(options: GraphOptions, gpu_bytes: Sequence[int], log_path: Path) -> Iterator[tuple[str, str]]:
    """Start `vllm serve` with `options`, wait until it is healthy, and yield its URL and its one-time API key."""
    if not is_installed(options.vllm_env):
        raise NerpError("An LLM graph requires a server: set --llm-url, or run `nerp llm install`.")
    port = processes.find_free_port()
    api_key = secrets.token_urlsafe()
    base_url = f"http://{processes.LOOPBACK}:{port}"
    env = {
        "PATH": f"{options.vllm_env.resolve() / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "VLLM_API_KEY": api_key,
        "VLLM_HOST_IP": processes.LOOPBACK,
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = build_serve_command(options, port, gpu_bytes)
    logger.info("Starting vLLM with %s; its log is %s", options.llm_model, log_path)
    with processes.run_service("vLLM", command, log_path, env) as service:
        service.wait_until(lambda: processes.is_healthy(f"{base_url}/health"), START_TIMEOUT_SECONDS)
        try:
            yield f"{base_url}/v1", api_key
        except NerpError:
            service.check_alive()  # a crashed server is the more informative error
            raise
