"""The functions that run on a Dask worker."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from nerp.backbones.devices import cpu
from nerp.backbones.devices.selection import get_device_type, resolve_devices, select_precision
from nerp.config.options import EncoderOptions
from nerp.errors import NerpError
from nerp.flows.execution.runner import Call, CallResult, execute_call
from nerp.pipeline.context import RunContext
from nerp.utils import processes
from nerp.utils.files import HOST_ID

MAX_CONTEXTS = 4  # a killed run never releases its context

_contexts: dict[str, RunContext] = {}  # by run id, so that a worker loads each run's model once
_ended_run_ids: set[str] = set()
_lock = threading.Lock()


class WorkerInfo(NamedTuple):
    device: str = ""
    precision: str = ""
    error: str = ""  # why the worker cannot be used
    cores: frozenset[tuple[str, int]] = frozenset()  # (host id, core index) for its CPU affinity


class WorkerCall:
    """A call with the run that it belongs to. Prefect would search a dataclass's fields for futures."""

    def __init__(self, run_id: str, options: EncoderOptions, index: int, call: Call) -> None:
        self.run_id = run_id
        self.options = options
        self.index = index
        self.call = call


def run_call(worker_call: WorkerCall) -> CallResult:
    context = _get_context(worker_call.run_id, worker_call.options)
    return execute_call(context, worker_call.index, worker_call.call)


def inspect_worker(options: EncoderOptions, marker: Path, nerp_version: str, api_url: str | None) -> WorkerInfo:
    """Check that this worker has `nerp_version`, sees the workspace's `marker`, and reaches `api_url` if one is set."""
    processes.bypass_proxies()
    if version("nerp-vlm") != nerp_version:
        return WorkerInfo(error=f"has nerp {version('nerp-vlm')}, expected {nerp_version}")
    if not marker.exists():
        return WorkerInfo(error=f"cannot access {marker.parent}; put the workspace on a shared file system")
    if api_url and not processes.is_healthy(f"{api_url}/health"):
        return WorkerInfo(error="cannot reach the Prefect server; set PREFECT_API_URL to an address that it can reach")
    try:
        device = resolve_devices(options.device)[0]
        return WorkerInfo(get_device_type(device), select_precision(options.precision, device), cores=_get_cores())
    except NerpError as error:
        return WorkerInfo(error=f"reports: {str(error).rstrip('.')}")


def divide_cores(workers: Sequence[WorkerInfo]) -> None:
    """Divide this worker's decoding cores among the `workers` whose CPU affinity overlaps its own."""
    cores = _get_cores()
    process_count = sum(not cores.isdisjoint(worker.cores) for worker in workers)
    cpu.set_decoding_process_count(max(1, process_count))


def end_run(run_id: str) -> None:
    """Reject further calls of `run_id`, stop its running calls, and release its device."""
    with _lock:
        _ended_run_ids.add(run_id)
        context = _contexts.pop(run_id, None)
    if context:
        context.stop_event.set()
        threading.Thread(target=context.close, daemon=True).start()  # this function blocks the worker's event loop


def _get_context(run_id: str, options: EncoderOptions) -> RunContext:
    with _lock:
        if run_id in _ended_run_ids:
            raise NerpError("The run has ended.")
        if run_id not in _contexts:
            multiprocessing.current_process().daemon = False  # a daemon cannot start processes to decode images
            logging.getLogger("nerp").setLevel(logging.INFO)  # the client shows these messages
            if len(_contexts) >= MAX_CONTEXTS:
                del _contexts[next(iter(_contexts))]
            _contexts[run_id] = RunContext(options, worker_name=f"{HOST_ID}-{os.getpid()}")
        return _contexts[run_id]


def _get_cores() -> frozenset[tuple[str, int]]:
    return frozenset((HOST_ID, core) for core in cpu.get_cpu_affinity())
