"""Run jobs in threads of this process."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial

from nerp.config.options import EncoderOptions
from nerp.flows.execution.runner import Call, CallResult, Runner, execute_call
from nerp.pipeline.context import RunContext
from nerp.tasks.caching import task

JOBS_PER_DEVICE = 2  # one uses the model while the other works on arrays or files


@dataclass(frozen=True)
class ThreadRunner(Runner):
    executor: ThreadPoolExecutor

    def submit_calls(self, calls: Mapping[str, Call]) -> Iterator[tuple[str, Callable[[], CallResult]]]:
        labels = {}
        for index, (label, call) in enumerate(calls.items()):
            run_task = partial(task(execute_call, run_name=label), self.context, index, call)
            # Prefect finds the flow run in the context variables.
            labels[self.executor.submit(copy_context().run, run_task)] = label
        for future in as_completed(labels):
            yield labels[future], future.result


@contextmanager
def start_threads(options: EncoderOptions) -> Iterator[ThreadRunner]:
    with closing(RunContext(options)) as context:
        executor = ThreadPoolExecutor(JOBS_PER_DEVICE * len(context.devices))
        try:
            yield ThreadRunner(context, executor)
        finally:
            executor.shutdown(cancel_futures=True)
