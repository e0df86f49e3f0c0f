"""What the thread runner and the Dask runner share: running jobs concurrently and collecting their results."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nerp.config.options import RunOptions
from nerp.evaluation.recorder import RunRecorder
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job

type JobFunction = Callable[[RunContext, RunOptions, Job, RunRecorder], None]
type Call = Callable[[RunContext], Any]


@dataclass(frozen=True)
class CallResult:
    value: Any
    work_counts: Counter[str]
    used_cache_files: frozenset[Path]


def execute_call(context: RunContext, index: int, call: Call) -> CallResult:
    """Run `call` on its own copy of `context`, whose device `index` selects."""
    job_context = context.copy_for_job(index)
    value = call(job_context)
    used_cache_files = frozenset(job_context.workspace.used_cache_files.copy())  # other threads add to the set
    return CallResult(value, job_context.work_counts, used_cache_files)


@dataclass(frozen=True)
class Runner(ABC):
    context: RunContext  # of this process

    @abstractmethod
    def submit_calls(self, calls: Mapping[str, Call]) -> Iterator[tuple[str, Callable[[], CallResult]]]:
        """Start `calls`. As each ends, yield its label and a function that returns its result or raises its error."""

    def prepare_jobs(self, options: RunOptions, jobs: Sequence[Job], recorder: RunRecorder) -> None:  # noqa: B027
        """Do any work that `jobs` share before they start."""

    def run_jobs(self, function: JobFunction, options: RunOptions, jobs: Sequence[Job], recorder: RunRecorder) -> None:
        """Call `function` for each of `jobs`, and add its results or its failure to `recorder` as it ends."""
        jobs_by_label = {f"{job.source.name}, seed {job.seed}": job for job in jobs}
        calls = {label: partial(_run_job, function, options, job) for label, job in jobs_by_label.items()}
        try:
            self.prepare_jobs(options, jobs, recorder)
            for label, get_result in self.submit_calls(calls):
                job = jobs_by_label[label]
                with recorder.capture_failure(job.source.name, job.seed):
                    recorder.merge(self.collect_result(get_result()))
        except BaseException:
            self.context.stop_event.set()
            raise

    def collect_result(self, result: CallResult) -> Any:
        """Add the counters of `result` to the run's, and return its value."""
        self.context.work_counts.update(result.work_counts)
        self.context.workspace.used_cache_files.update(result.used_cache_files)
        return result.value


def _run_job(function: JobFunction, options: RunOptions, job: Job, context: RunContext) -> RunRecorder:
    recorder = RunRecorder()
    with recorder.capture_failure(job.source.name, job.seed):
        function(context, options, job, recorder)
    return recorder
