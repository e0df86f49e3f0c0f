"""Limit the output of `prefect deployment run --watch` to nerp's log messages and the result."""

import logging
from collections.abc import Callable, Iterable
from functools import partial, wraps

from nerp.errors import NerpError
from nerp.tasks.caching import is_in_flow_run

logger = logging.getLogger(__name__)


def is_in_deployment() -> bool:
    if not is_in_flow_run():
        return False
    from prefect.runtime import deployment

    return bool(deployment.id)


def run_as_subflow[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` as a subflow in a deployment, since `--watch` prints three lines for each task of its own run."""
    from prefect import flow
    from prefect.runtime import flow_run

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_in_deployment() or flow_run.parent_flow_run_id:
            return function(*args, **kwargs)
        _forward_logs(flow_run.id)

        @flow(name="nerp-stages", flow_run_name="stages", persist_result=False)
        def run_stages() -> T:
            return function(*args, **kwargs)

        try:
            return run_stages()
        except NerpError as error:
            logger.error("%s", error)
            raise

    return wrapper


def log_result(lines: Iterable[str]) -> None:
    """Log `lines` as the result of a deployment. A command prints its result itself."""
    if is_in_deployment():
        logger.info("Result:\n%s", "\n".join(lines))


def _forward_logs(flow_run_id: str | None) -> None:
    """Send nerp's progress messages to `flow_run_id`. The worker started this process for that run alone."""
    nerp_logger = logging.getLogger("nerp")
    nerp_logger.setLevel(logging.INFO)
    for handler in nerp_logger.handlers:
        handler.addFilter(partial(_filter_record, flow_run_id))


def _filter_record(flow_run_id: str | None, record: logging.LogRecord) -> bool:
    """Assign nerp's `record` to `flow_run_id`, and drop Prefect's traceback of a `NerpError`."""
    from rich.markup import escape

    if record.name.startswith("nerp"):
        record.flow_run_id = flow_run_id
        record.msg = escape(record.getMessage())  # `--watch` parses brackets as markup
        record.args = ()
    return not (record.exc_info and isinstance(record.exc_info[1], NerpError))
