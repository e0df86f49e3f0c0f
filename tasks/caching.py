"""Two decorators that make a function a stage: `task` always runs it, and `cached_task` caches its result.

In a flow run a stage is a Prefect task. Otherwise it is a plain call, which uses the same cache and imports no Prefect.

Features, tuned models and the LLM's answers have their own caches. A task's result is stored whole and only when the
task ends, so this cache could not reuse single rows, resume after a kill, or keep a large test set out of memory.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Concatenate

from nerp.pipeline.context import RunContext
from nerp.tasks.result_files import discard_foreign_result, read_or_compute
from nerp.utils.hashing import fingerprint

type Stage[**P, T] = Callable[Concatenate[RunContext, P], T]


def is_in_flow_run() -> bool:
    if "prefect" not in sys.modules:
        return False
    from prefect.context import FlowRunContext, TaskRunContext

    return bool(FlowRunContext.get() or TaskRunContext.get())


def task[**P, T](function: Callable[P, T], run_name: str | None = None) -> Callable[P, T]:
    """Make `function` a stage that always runs. Prefect's UI shows it as `run_name`, if that is set."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_in_flow_run():
            return function(*args, **kwargs)
        from nerp.tasks.prefect_tasks import run_task

        return run_task(function, run_name, args, kwargs)

    return wrapper


def cached_task[**P, T](version: int, key: Callable[..., object] | None = None) -> Callable[[Stage[P, T]], Stage[P, T]]:
    """Make a function a stage that is cached in the workspace, by the content of its arguments or of `key(...)`.

    Increment `version` when the computation or the fields of its result change.
    """

    def decorate(function: Stage[P, T]) -> Stage[P, T]:
        @wraps(function)
        def wrapper(context: RunContext, /, *args: P.args, **kwargs: P.kwargs) -> T:
            inputs = key(context, *args, **kwargs) if key else (args, kwargs)
            path = context.workspace.stages / f"{function.__name__}-{fingerprint(version, inputs)}"
            compute = partial(_compute_stage, context, partial(function, context, *args, **kwargs))
            context.workspace.raise_if_interrupted()
            context.workspace.used_cache_files.add(path)
            with context.workspace.lock(path.with_suffix(".lock")):  # Prefect's file locks would outlive a killed run
                if not is_in_flow_run():
                    return read_or_compute(path, compute)
                from nerp.tasks.prefect_tasks import run_cached_task

                discard_foreign_result(path)
                return run_cached_task(function.__name__, path, compute)

        return wrapper

    return decorate


def _compute_stage[T](context: RunContext, compute: Callable[[], T]) -> T:
    context.count_work("array stages")
    return compute()
