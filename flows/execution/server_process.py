"""The process of the Prefect server that nerp starts: `python -m nerp.flows.execution.server_process PORT`."""

import sys
from typing import Any

import uvicorn
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings

from nerp.utils.processes import LOOPBACK


def main(port: int) -> None:
    app = create_app(final=True)
    allowed_origins = get_current_settings().server.api.cors_allowed_origins.encode().split(b",")

    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        """Reject cross-origin WebSockets. CORS does not cover them, so any web page could read the logs and events."""
        if scope["type"] == "websocket" and dict(scope["headers"]).get(b"origin") not in (None, *allowed_origins):
            await send({"type": "websocket.close"})
        else:
            await app(scope, receive, send)

    uvicorn.run(handle_request, host=LOOPBACK, port=port, log_level="warning")


if __name__ == "__main__":
    main(int(sys.argv[1]))
