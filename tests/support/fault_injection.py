"""Run the evaluation flow in a subprocess that reports each step, and can be killed at one or run out of disk space."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

from nerp.errors import format_error
from nerp.flows.evaluate import evaluate_datasets
from nerp.flows.execution import thread_runner
from nerp.flows.execution.launch import run_flow
from nerp.models.tuners import training
from nerp.pipeline.context import RunContext
from nerp.store import vectors

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["open_clip", "torch._dynamo", "nerp.flows.evaluate"])


class FaultInjectedProcess:
    """A started run. It kills itself at the first step for which `should_kill` is true."""

    def __init__(self, dataset, options, should_kill=None, max_file_size=None):
        self._receiver, sender = FORK_SERVER.Pipe(duplex=False)
        arguments = (sender, should_kill, max_file_size, dataset, options)
        self._process = FORK_SERVER.Process(target=_run_with_faults, args=arguments, daemon=True)
        self._process.start()
        sender.close()

    def wait(self):
        """Return the exit status and the steps. If the run raised an error, its message is the last step."""
        steps = []
        try:
            while self._receiver.poll(300):
                steps.append(self._receiver.recv())
        except EOFError:
            self._process.join(60)
        self._process.kill()
        return self._process.exitcode, steps


class KillTrigger:
    """Fires at the last of `reference_steps`, from an uninterrupted run, in a run resumed after `completed_steps`."""

    def __init__(self, reference_steps, completed_steps):
        *earlier_steps, self._step = reference_steps
        save_indices = [index for index, step in enumerate(earlier_steps) if is_progress(step)]
        steps_since_save = earlier_steps[save_indices[-1] + 1 :] if save_indices else earlier_steps
        self._remaining_saves = len(save_indices) - sum(map(is_progress, completed_steps))
        self._remaining_repeats = steps_since_save.count(self._step)

    def __call__(self, step):
        if self._remaining_saves > 0:
            self._remaining_saves -= is_progress(step)
        elif step == self._step:
            self._remaining_repeats -= 1
        return self._remaining_repeats < 0


def is_progress(step):
    """Return whether `step` saves something that no later run should recompute."""
    return step.startswith(("save cache/", "save models", "save records/graphs"))


def _run_with_faults(sender, should_kill, max_file_size, dataset, options):
    count_work = RunContext.count_work

    def report_step(step):
        if should_kill and should_kill(step):
            os.kill(os.getpid(), signal.SIGKILL)
        sender.send(step)

    def report_atomic_write(event, arguments):
        if event == "os.rename" and str(arguments[0]).endswith(".draft"):
            *directories, name = Path(arguments[1]).relative_to(options["workspace"]).parts
            prefix = [directory for directory in directories[:2] if not directory.endswith(".draft")]
            report_step("save " + "/".join(prefix or [name]))

    def report_and_count_work(self, kind):
        report_step(kind)
        count_work(self, kind)

    sys.addaudithook(report_atomic_write)
    RunContext.count_work = report_and_count_work
    thread_runner.JOBS_PER_DEVICE = 1  # makes the order of the steps deterministic
    vectors.SHARD_ROWS = 8
    vectors.SHARD_SECONDS = float("inf")
    training.SAVE_INTERVAL_SECONDS = 0
    if max_file_size is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    try:
        run_flow(evaluate_datasets, datasets=[str(dataset)], **options)
    except Exception as error:
        sender.send(format_error(error))
        os._exit(1)
    os._exit(0)
