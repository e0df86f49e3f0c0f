"""Define a flow, and run it with or without a Prefect server.

Prefect is imported only if a server is configured. Importing it takes over a second, reconfigures the root logger,
and starts analytics that only an environment variable can disable.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nerp.config.options import Options
from nerp.config.signatures import expand_options, make_flow_parameter

if TYPE_CHECKING:
    from prefect import Flow

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FlowDefinition[T]:
    name: str  # of the deployment, and of each run in Prefect's UI
    options_class: type[Options]
    function: Callable[..., T]

    @cached_property
    def prefect_flow(self) -> "Flow[..., T]":
        from prefect import flow

        from nerp.flows.execution.subflow import run_as_subflow

        add_parameters = expand_options(self.options_class, make_flow_parameter)
        function = add_parameters(run_as_subflow(self.function))
        return flow(name="nerp", flow_run_name=self.name, persist_result=False)(function)

    def get_entry_point(self, attribute: str) -> "Flow[..., T]":
        """Return the Prefect flow if `attribute` is its name. This serves as the `__getattr__` of the flow's module."""
        if attribute != self.name.replace("-", "_"):
            raise AttributeError(f"module {self.function.__module__!r} has no attribute {attribute!r}")
        return self.prefect_flow


def define_flow[T](name: str, options_class: type[Options]) -> Callable[[Callable[..., T]], FlowDefinition[T]]:
    """Make a function the flow `name`, whose `**overrides` are the fields of `options_class`."""
    return lambda function: FlowDefinition(name, options_class, function)


def run_flow[T](flow: FlowDefinition[T], /, **parameters: Any) -> T:
    """Run `flow` under the Prefect server in PREFECT_API_URL, or else call its stages directly, with the same cache."""
    api_url = os.environ.get("PREFECT_API_URL")
    if not api_url or not _check_server(api_url):
        return flow.function(**parameters)
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: api_url}):  # Prefect reads the environment only when it is imported
        # The flow validates its options itself, and records a failure.
        return flow.prefect_flow.with_options(validate_parameters=False)(**parameters)


def _check_server(api_url: str) -> bool:
    """Return whether a server responds at `api_url`, and warn if none does."""
    from nerp.flows.execution.server import is_reachable

    if is_reachable(api_url):
        return True
    logger.warning("The Prefect server in PREFECT_API_URL does not respond, so this run is not reported to it.")
    return False
