"""Collect a run's rows and failures as its jobs finish, and publish them together."""

import json
import secrets
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from nerp.config.options import FitOptions, Options, RunOptions
from nerp.data.file_listing import escape_path
from nerp.data.readers.parquet_images import get_display_path
from nerp.errors import NerpError, format_error
from nerp.store import database, pruning, records
from nerp.store.workspace import Workspace

if TYPE_CHECKING:  # slow to import, and a rejected command does not need them
    from nerp.backbones.spec import Backbone
    from nerp.graph.graph import Graph
    from nerp.pipeline.context import RunContext


class RunRecorder:
    def __init__(self) -> None:
        started_at = records.get_utc_now()
        self.run_id = f"{started_at:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self.run_metadata: dict[str, Any] = {"started_at": started_at}  # the columns of the table `runs`
        self.failures: list[str] = []
        self.published = False
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)

    def add_tables(self, tables: Mapping[str, pa.Table]) -> None:
        for name, table in tables.items():
            self._tables[name].append(table)

    def merge(self, other: "RunRecorder") -> None:
        """Add the rows and failures of `other`, the recorder of one job."""
        for name, tables in other._tables.items():
            self._tables[name] += tables
        self.failures += [message for message in other.failures if message not in self.failures]

    def add_graph(self, dataset: str, scope: str | None, graph: "Graph") -> None:
        """Record that `dataset` used `graph`. `scope` is None for the source graph that calibrates a transfer."""
        self.run_metadata["graph_source"] = graph.source
        graph_columns = {"name": graph.name, "version": graph.version, "digest": graph.digest}
        self._add_row("graphs_used", dataset=dataset, scope=scope, **graph_columns)

    def add_leaks(self, dataset: str, duplicates: Mapping[str, str]) -> None:
        """Record `duplicates`, which maps test images to training images with identical content."""
        if duplicates:
            paths = {
                "test_path": list(map(get_display_path, duplicates)),
                "training_path": list(map(get_display_path, duplicates.values())),
            }
            self._tables["leaked_images"].append(pa.table({"dataset": [dataset] * len(duplicates), **paths}))

    @contextmanager
    def capture_failure(self, dataset: str, seed: int | None = None) -> Iterator[None]:
        """Record and suppress an exception in the block, as a failure of `dataset` and `seed`."""
        try:
            yield
        except Exception as error:
            self._add_failure(error, dataset, seed)

    def require_nonempty[T](self, items: list[T]) -> list[T]:
        """Return `items`, or raise the recorded failures if it is empty."""
        if not items:
            raise NerpError("\n".join(self.failures))
        return items

    def publish(self, context: "RunContext", backbone: "Backbone") -> None:
        """Write the run's records, with the devices, work counts and status of `context`."""
        defaults = {"device": ",".join(context.devices), "backbone": backbone.label, "precision": context.precision}
        self.run_metadata = defaults | self.run_metadata
        self.run_metadata["work"] = json.dumps(context.work_counts)
        status = "failed" if self.failures else "completed"
        if context.stop_event.is_set():
            status = "interrupted"
        self.write_records(context.workspace, status)

    def publish_failure(self, workspace_path: Path, error: Exception) -> None:
        """Record a run that failed with `error` before its jobs started."""
        if str(error) != "\n".join(self.failures):
            self._add_failure(error, None, None)
        self.write_records(Workspace(workspace_path), "failed")

    def write_records(self, workspace: Workspace, status: str) -> None:
        self.published = True
        self._add_row(
            "runs", **self.run_metadata, status=status, finished_at=records.get_utc_now(), version=version("nerp-vlm")
        )
        self._tables[pruning.USAGE_TABLE] = [pruning.build_usage_table(workspace)]
        records.write_run(workspace, self.run_id, self._tables)
        database.refresh_snapshot(workspace)

    def _add_failure(self, error: Exception, dataset: str | None, seed: int | None) -> None:
        prefix = f"{dataset}: " if dataset and not isinstance(error, NerpError) else ""
        message = escape_path(prefix + format_error(error))
        traceback_text = escape_path("".join(traceback.format_exception(error)))
        self._add_row(
            "failures", dataset=dataset and escape_path(dataset), seed=seed, error=message, traceback=traceback_text
        )
        if message not in self.failures:
            self.failures.append(message)

    def _add_row(self, table: str, **row: Any) -> None:
        self._tables[table].append(pa.Table.from_pylist([row]))


@contextmanager
def record_run[OptionsT: (RunOptions, FitOptions)](
    options_type: type[OptionsT], overrides: Mapping[str, Any], datasets: Sequence[str] | None = None
) -> Iterator[tuple[OptionsT, RunRecorder]]:
    """Load `options_type` with `overrides`, and record any error that exits the block before the run is published.

    Such an error creates a missing workspace only if `datasets` is passed, and never inside a dataset directory.
    """
    recorder = RunRecorder()
    recorder.run_metadata |= {"protocol": "base-to-novel" if options_type is RunOptions else "fit", "options": "{}"}
    recorder.run_metadata |= {name: str(overrides[name]) for name in ("name", "protocol") if overrides.get(name)}
    workspace_path = None
    may_create_workspace = False
    try:
        options = options_type.load(**overrides)
        workspace_path = options.workspace
        recorder.run_metadata |= {"options": options.model_dump_json(), "partial": False}
        if isinstance(options, RunOptions):
            recorder.run_metadata.update(name=options.name, protocol=options.protocol, partial=bool(options.limit))
            may_create_workspace = datasets is not None and not _is_workspace_inside_data(options, datasets)
        yield options, recorder
    except Exception as error:
        workspace_path = workspace_path or _resolve_workspace_path(overrides)
        if not recorder.published and (may_create_workspace or Workspace.exists(workspace_path)):
            with suppress(NerpError, OSError):  # the original error is more informative
                recorder.publish_failure(workspace_path, error)
        raise


def _is_workspace_inside_data(options: RunOptions, datasets: Sequence[str]) -> bool:
    workspace_path = options.workspace.resolve()
    data_paths: list[str | Path] = [options.data_root, options.source, *datasets]
    return any(workspace_path.is_relative_to(Path(path).expanduser().resolve()) for path in data_paths)


def _resolve_workspace_path(overrides: Mapping[str, Any]) -> Path:
    """Return the workspace of a run whose other `overrides` are invalid."""
    try:
        return Options.load(workspace=overrides.get("workspace"), config=overrides.get("config")).workspace
    except NerpError:
        return Path(overrides.get("workspace") or Options.model_fields["workspace"].default)
