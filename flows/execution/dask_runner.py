"""Run jobs on a Dask cluster that shares this machine's file system. This module needs the extra `dask`."""

import logging
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from nerp.backbones.spec import Backbone
from nerp.config.options import ClusterOptions, RunOptions
from nerp.data import protocols
from nerp.data.dataset import HashedImages
from nerp.errors import NerpError, format_error
from nerp.evaluation.recorder import RunRecorder
from nerp.flows.execution import worker
from nerp.flows.execution.runner import Call, CallResult, Runner
from nerp.pipeline import feature_cache
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.store.workspace import Workspace
from nerp.tasks.caching import is_in_flow_run
from nerp.tasks.data import sample_test_images, sample_training_pool
from nerp.utils.arrays import split_into_batches

try:
    from distributed import Client, Future, KilledWorker, as_completed
    from prefect_dask.client import PrefectDaskClient
except ModuleNotFoundError:
    raise NerpError("--scheduler needs prefect-dask; install nerp with its extra: pip install '.[dask]'.") from None

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 10
SHARDS_PER_WORKER = 4  # so that no worker is idle for long at the end
MIN_SHARD_SIZE = 16
MAX_SHARD_SIZE = 16_384


@dataclass(frozen=True)
class DaskRunner(Runner):
    run_id: str
    options: ClusterOptions
    client: Client
    workers: Sequence[worker.WorkerInfo]

    def submit_calls(self, calls: Mapping[str, Call]) -> Iterator[tuple[str, Callable[[], CallResult]]]:
        labels = {}
        for index, (label, call) in enumerate(calls.items()):
            worker_call = worker.WorkerCall(self.run_id, self.options, index, call)
            future = self.client.submit(_create_worker_function(label), worker_call, pure=False)
            labels[future] = label
        for future in as_completed(labels, loop=self.client.loop):
            yield labels[future], partial(self._get_result, labels[future], future)

    def prepare_jobs(self, options: RunOptions, jobs: Sequence[Job], recorder: RunRecorder) -> None:
        """Encode the images of `jobs` on all workers, since each job runs on only one."""
        devices = "/".join(sorted({info.device for info in self.workers}))
        recorder.run_metadata["device"] = f"Dask ({len(self.workers)} × {devices})"
        if options.arrays:
            return
        try:
            self.encode_images(jobs[0].model.frozen_backbone, self._collect_images(options, jobs))
        except Exception as error:  # the affected job will record it
            logger.warning("The jobs will encode the remaining images: %s", format_error(error))

    def encode_images(self, backbone: Backbone, images: HashedImages) -> None:
        """Write the features of `images` to the cache, with one call for each shard."""
        missing = feature_cache.find_uncached_images(self.context, backbone, images)
        absolute_paths = [type(path)(Path(path).absolute()) for path in missing.paths]  # preserves a `RawImagePath`
        missing = replace(missing, paths=np.array(absolute_paths, object))
        shard_size = math.ceil(len(missing) / SHARDS_PER_WORKER / len(self.workers))
        shard_size = min(max(shard_size, MIN_SHARD_SIZE), MAX_SHARD_SIZE)
        shards = [missing.take(np.array(rows)) for rows in split_into_batches(range(len(missing)), shard_size)]
        calls = {
            f"shard {number} of {len(shards)}": partial(feature_cache.fill_cache, backbone=backbone, images=shard)
            for number, shard in enumerate(shards, start=1)
        }
        completed = self.submit_calls(calls)
        for _, get_result in self.context.track_progress(completed, "Encoding shards", len(calls), "shards encoded"):
            self.collect_result(get_result())

    def _collect_images(self, options: RunOptions, jobs: Sequence[Job]) -> HashedImages:
        splits = [images for job in jobs for images in (job.shots, job.validation)]
        dataset_pairs = {target.name: (job.source, target) for job in jobs for target in job.targets}
        for source, target in dataset_pairs.values():
            splits.append(sample_test_images(self.context, target, options.limit))
            if options.needs_pool:
                base_count = protocols.count_base_classes(options.protocol, source, target)
                splits.append(sample_training_pool(self.context, target, base_count))
        return reduce(HashedImages.concatenate, splits)

    def _get_result(self, label: str, future: "Future[CallResult]") -> CallResult:
        try:
            return future.result()
        except KilledWorker:
            raise NerpError(f"Every worker that ran {label} died; see the workers' logs.") from None
        except CancelledError:
            raise NerpError(f"The Dask scheduler at {self.options.scheduler} was lost; run again to resume.") from None


@contextmanager
def connect_to_cluster(options: ClusterOptions) -> Iterator[DaskRunner]:
    """Connect to `options.scheduler`. The runner's own context is on the CPU, since only the workers need a GPU."""
    run_id = uuid.uuid4().hex
    options = options.model_copy(update={"workspace": options.workspace.resolve()})
    try:
        client = PrefectDaskClient(options.scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NerpError(f"No Dask scheduler responds at {options.scheduler} ({error}).") from None
    with client:
        workers = _check_workers(client, options)
        options = options.model_copy(update={"precision": workers[0].precision})
        client.forward_logging("nerp", logging.INFO)
        with closing(RunContext(options.model_copy(update={"device": "cpu"}))) as context:
            try:
                yield DaskRunner(context, run_id, options, client, workers)
            finally:
                with suppress(OSError):  # the scheduler has exited
                    client.run(worker.end_run, run_id, on_error="ignore")


def _create_worker_function(label: str) -> Any:
    """Return `worker.run_call`, as a Prefect task named `label` in a flow run."""
    if not is_in_flow_run():
        return worker.run_call
    from nerp.tasks.prefect_tasks import create_task

    return create_task(worker.run_call, label)


def _get_api_url() -> str | None:
    from prefect.settings import get_current_settings

    return get_current_settings().api.url if is_in_flow_run() else None


def _check_workers(client: Client, options: ClusterOptions) -> list[worker.WorkerInfo]:
    if not client.nthreads():
        logger.info("Waiting for a worker to join %s", options.scheduler)
        client.wait_for_workers(1)
    marker = Workspace(options.workspace).marker
    try:
        workers_by_address = client.run(worker.inspect_worker, options, marker, version("nerp-vlm"), _get_api_url())
    except Exception as error:
        raise NerpError(f"A worker cannot run nerp ({format_error(error)}); start it in this environment.") from None
    for address, info in workers_by_address.items():
        if info.error:
            raise NerpError(f"The worker {address} {info.error}.")
    workers = list(workers_by_address.values())
    precisions = sorted({info.precision for info in workers})
    if len(precisions) > 1:
        raise NerpError(f"The workers would use different precisions ({', '.join(precisions)}); set --precision.")
    client.run(worker.divide_cores, workers)
    return workers
