"""Start a Prefect server on the loopback interface, and check whether one responds."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path

from nerp.errors import NerpError
from nerp.utils import processes

PREFECT_COMMAND = (sys.executable, "-m", "prefect", "--no-prompt")
START_TIMEOUT_SECONDS = 180


def start_server(port: int, home: Path, log: Path, **env: str) -> AbstractContextManager[processes.Service]:
    """Run a server on `port` with its database in `home`, apart from the user's Prefect database and profiles."""
    home.mkdir(parents=True, exist_ok=True)
    address = f"http://{processes.LOOPBACK}:{port}"
    command = [sys.executable, "-P", "-m", "nerp.flows.execution.server_process", str(port)]
    server_env = {
        "PREFECT_HOME": str(home),
        "PREFECT_PROFILES_PATH": str(home / "profiles.toml"),
        "PREFECT_PROFILE": "ephemeral",
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///prefect.db",  # an absolute path may contain ?
        "PREFECT_API_URL": f"{address}/api",
        # By default any web page may call the API, and through it run commands on the worker.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{address},http://localhost:{port}",
        "PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED": "true",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    return processes.run_service("The Prefect server", command, log, server_env | env, cwd=home)


def wait_for_server(service: processes.Service, api_url: str) -> None:
    service.wait_until(lambda: processes.is_healthy(f"{api_url}/health"), START_TIMEOUT_SECONDS)


def is_reachable(api_url: str) -> bool:
    """Return whether a server responds at `api_url`. Raise `NerpError` if it rejects this client's credentials."""
    from prefect.client.orchestration import get_client
    from prefect.exceptions import PrefectHTTPStatusError
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: api_url}), get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            return False
        try:
            client.hello()  # unlike the health check, it requires authentication
        except PrefectHTTPStatusError as error:
            if error.response.status_code in (401, 403):
                raise NerpError(
                    f"The Prefect server at {error.request.url.host} rejects this client; "
                    "set its password in PREFECT_API_AUTH_STRING, or its key in PREFECT_API_KEY."
                ) from None
    return True
