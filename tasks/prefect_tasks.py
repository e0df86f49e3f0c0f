"""Run a stage as a Prefect task. Only a flow run imports this module."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import Context, copy_context
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any

import prefect
from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.transactions import get_transaction
from prefect.utilities.annotations import opaque

from nerp.tasks.serializer import ArraySerializer

# Prefect's built-in policies key on the run or on the task's source, so they would never hit, or hit stale results.
CONTENT_KEY_POLICY = CachePolicy.from_cache_key_fn(lambda _, parameters: parameters["key"])


@lru_cache
def create_task(function: Callable[..., Any], run_name: str | None) -> Any:
    escaped_name = run_name and run_name.replace("{", "{{").replace("}", "}}")  # Prefect formats it as a template
    decorate = prefect.task(task_run_name=escaped_name, cache_policy=NO_CACHE, persist_result=False)
    return decorate(_detach_from_transaction(function))


def run_task[T](function: Callable[..., T], run_name: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> T:
    # Without `opaque`, Prefect would search every argument for futures, down to each class name.
    opaque_args = [opaque(value) for value in args]
    opaque_kwargs = {name: opaque(value) for name, value in kwargs.items()}
    return create_task(function, run_name)(*opaque_args, **opaque_kwargs)


def run_cached_task[T](name: str, path: Path, compute: Callable[[], T]) -> T:
    """Run `compute` as the task `name`, unless Prefect finds its result at `path`."""
    return _create_cached_task(name, path.parent)(path.name, opaque(compute))


@lru_cache
def _create_cached_task(name: str, directory: Path) -> Any:
    decorate = prefect.task(
        name=name,
        cache_policy=CONTENT_KEY_POLICY,
        result_storage=directory,
        result_serializer=ArraySerializer(),
        cache_result_in_memory=False,
    )
    return decorate(_detach_from_transaction(_compute_result))


def _compute_result[T](key: str, compute: Callable[[], T]) -> T:
    """Call `compute`. Only `CONTENT_KEY_POLICY` reads `key`."""
    return compute()


def _detach_from_transaction[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Let the tasks that `function` calls commit independently.

    Otherwise they join the calling task's transaction, which stores none of their results until it succeeds,
    and keeps all their arguments in memory until then.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        transaction = get_transaction()
        detached_context = Context()
        for variable, value in copy_context().items():
            if value is not transaction:
                detached_context.run(variable.set, value)
        return detached_context.run(function, *args, **kwargs)

    return wrapper
