"""Start a Prefect server and a worker unless they are running, and register the deployments."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import yaml
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from nerp.errors import NerpError
from nerp.flows.execution.server import (
    PREFECT_COMMAND,
    START_TIMEOUT_SECONDS,
    is_reachable,
    start_server,
    wait_for_server,
)
from nerp.store.workspace import Workspace
from nerp.utils import processes

WORK_POOL = "nerp"
DEFAULT_PORT = 4200
WORKER_PREFIX = f"nerp-{socket.gethostname()}-"
# Without these, `prefect deployment run --watch` shows no log message, and so no result.
LOG_STREAMING_ENV = {
    "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
    "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
}


def serve_deployments(workspace: Workspace, port: int | None) -> None:
    """Serve the deployments for `workspace`. Block until interrupted, if a server or a worker had to be started."""
    local_url = f"http://{processes.LOOPBACK}:{port or DEFAULT_PORT}/api"
    api_url = local_url if port else get_current_settings().api.url or local_url

    with ExitStack() as stack, temporary_settings({PREFECT_API_URL: api_url}):
        services = []
        if not is_reachable(api_url):
            services.append(_start_local_server(stack, workspace, api_url))
        client = stack.enter_context(get_client(sync_client=True))
        if not _list_live_workers(client):
            services.append(_start_worker(stack, client, workspace, api_url))
        names = _register_deployments(client, workspace, api_url)

        print(
            f"{', '.join(names[:-1])} and {names[-1]} are deployed at {api_url.removesuffix('/api')}",
            f"Results are written to {workspace.database}. In another terminal:\n",
            f"  export PREFECT_API_URL={api_url}",
            f"  {Path(sys.executable).with_name('prefect')} deployment run nerp/evaluate"
            " -p datasets=eurosat -p data_root=data --watch\n",
            "Ctrl-C stops what was started here." if services else "The server and a worker were running already.",
            sep="\n",
            flush=True,
        )
        while services:
            for service in services:
                service.check_alive()
            time.sleep(1)


def _start_local_server(stack: ExitStack, workspace: Workspace, api_url: str) -> processes.Service:
    url = urlsplit(api_url)
    if url.scheme != "http" or url.hostname not in (processes.LOOPBACK, "localhost") or not url.port:
        raise NerpError(f"The Prefect server at {url.hostname} does not respond; start it, or pass --port.")
    log = workspace.logs / "prefect-server.log"
    service = stack.enter_context(start_server(url.port, workspace.root / "prefect", log, **LOG_STREAMING_ENV))
    wait_for_server(service, api_url)
    return service


def _start_worker(stack: ExitStack, client: SyncPrefectClient, workspace: Workspace, api_url: str) -> processes.Service:
    name = f"{WORKER_PREFIX}{os.getpid()}"
    command = [*PREFECT_COMMAND, "worker", "start", "--pool", WORK_POOL, "--type", "process", "--name", name]
    env = {"PREFECT_API_URL": api_url, "PREFECT_WORKER_QUERY_SECONDS": "2"}
    log = workspace.logs / "prefect-worker.log"
    service = stack.enter_context(processes.run_service("The worker", command, log, env))
    service.wait_until(lambda: name in _list_live_workers(client), START_TIMEOUT_SECONDS)
    return service


def _list_live_workers(client: SyncPrefectClient) -> list[str]:
    try:
        workers = client.read_workers_for_work_pool(WORK_POOL)
    except PrefectHTTPStatusError as error:
        if error.response.status_code == 404:  # the first worker creates the pool
            return []
        raise NerpError(f"The Prefect server rejected a request (HTTP {error.response.status_code}).") from None
    return [worker.name for worker in workers if worker.status.value == "ONLINE" and not _has_exited(worker.name)]


def _has_exited(worker_name: str) -> bool:
    """Check the process of a worker on this host, since the server lists it as online for a minute after it exits."""
    pid = worker_name.removeprefix(WORKER_PREFIX)
    return pid != worker_name and pid.isdigit() and processes.has_exited(int(pid))


def _register_deployments(client: SyncPrefectClient, workspace: Workspace, api_url: str) -> list[str]:
    """Deploy `prefect.yaml` for the working directory and `workspace`, and return the deployments' names."""
    project = yaml.safe_load(files("nerp.flows").joinpath("prefect.yaml").read_text())
    for deployment in project["deployments"]:
        variables = deployment["work_pool"]["job_variables"]
        variables["working_dir"] = str(Path.cwd())
        variables["env"]["NERP_WORKSPACE"] = str(workspace.root)
        deployment |= _read_user_settings(client, deployment["name"])
    command = [*PREFECT_COMMAND, "deploy", "--all"]
    env = os.environ | {"PREFECT_API_URL": api_url}
    with TemporaryDirectory() as directory:
        Path(directory, "prefect.yaml").write_text(yaml.safe_dump(project))
        process = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, check=False)
    if process.returncode:
        raise NerpError(f"`prefect deploy` failed:\n{process.stdout}{process.stderr}")
    return [f"nerp/{deployment['name']}" for deployment in project["deployments"]]


def _read_user_settings(client: SyncPrefectClient, name: str) -> dict[str, Any]:
    """Return the parameters and schedules of the deployment `name`, so that redeploying preserves edits in the UI."""
    try:
        deployment = client.read_deployment_by_name(f"nerp/{name}")
    except ObjectNotFound:
        return {}
    schedules = [
        entry.schedule.model_dump(mode="json", exclude_none=True)
        | entry.model_dump(mode="json", include={"active", "slug", "parameters"}, exclude_none=True)
        for entry in deployment.schedules
    ]
    return {"parameters": deployment.parameters, "schedules": schedules}
