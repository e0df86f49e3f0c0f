"""The `nerp/refresh-graphs` deployment, and the graph stage that the other flows share with it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from nerp.config.options import GraphOptions, TuningOptions
from nerp.data.dataset import Dataset
from nerp.data.protocols import Scope
from nerp.errors import NerpError, format_error, format_truncated_list
from nerp.evaluation.recorder import RunRecorder
from nerp.evaluation.summary import describe_work
from nerp.flows.execution.launch import define_flow
from nerp.graph.class_source import ClassSource
from nerp.graph.graph import Graph, GraphChange
from nerp.graph.spec import GraphSpec, create_file_spec, create_refresh_spec, create_scope_specs
from nerp.graph.versions import require_graph
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.store import records
from nerp.store.workspace import Workspace
from nerp.tasks.graphs import ask_llm, build_graph, prepare_questions
from nerp.tasks.publishing import publish_graphs

logger = logging.getLogger(__name__)

type BuildResults = dict[str, GraphChange | Exception]  # by graph name
type GraphKey = tuple[str, str]  # the names of a dataset and a scope
type RequiredGraphs = dict[GraphKey, tuple[Dataset, Scope]]


@define_flow("refresh-graphs", GraphOptions)
def update_graphs(
    name: Annotated[str | None, Field(description="One graph; by default all in the workspace.")] = None,
    classes_file: Annotated[Path | None, Field(description="A new class list for the named graph.")] = None,
    pairs: Annotated[Path | None, Field(description="Your own pairs for the named graph: JSON or CSV.")] = None,
    **overrides: Any,
) -> list[GraphChange]:
    """Read each graph's class file or dataset again, and ask the LLM about the classes whose question changed."""
    if name is None and (classes_file or pairs):
        raise NerpError("classes_file and pairs need the name of their graph.")
    options = GraphOptions.load(**overrides)
    workspace = Workspace(options.workspace)
    graph_names = records.list_graph_names(workspace) if name is None else [name]
    if not graph_names:
        logger.warning("%s has no graphs to refresh; build one with `nerp graph`.", workspace.root)

    specs = []
    results: BuildResults = {}
    dataset_cache: dict[ClassSource, Dataset] = {}
    for graph_name in graph_names:
        try:
            if classes_file or pairs:
                specs.append(create_file_spec(workspace, graph_name, classes_file, pairs, overrides))
            elif spec := create_refresh_spec(workspace, graph_name, overrides, dataset_cache):
                specs.append(spec)
        except Exception as error:
            results[graph_name] = error
    if not specs:  # before the devices are resolved, which may import torch
        _raise_failures(results, include_names=name is None)

    context = RunContext(options)
    results |= build_graphs(context, specs)
    _raise_failures(results, include_names=name is None)
    logger.info("%s", describe_work(context.work_counts))
    return _select_changes(results)


__getattr__ = update_graphs.get_entry_point  # `refresh_graphs`, the Prefect flow that prefect.yaml names


def build_graphs(context: RunContext, specs: Sequence[GraphSpec]) -> BuildResults:
    """Return the change or the error for each of `specs`. Questions are grouped by LLM, so that each loads once."""
    results: BuildResults = {}
    builders_by_llm = defaultdict(list)
    for spec in specs:
        try:
            builder = prepare_questions(context, spec)
            builders_by_llm[builder.llm_settings].append(builder)
        except Exception as error:
            results[spec.name] = error

    for builders in builders_by_llm.values():
        try:
            if any(builder.questions for builder in builders):
                results |= ask_llm(context, builders)
        except Exception as error:
            results |= {builder.spec.name: error for builder in builders if builder.find_unanswered_questions(context)}

    for builder in chain.from_iterable(builders_by_llm.values()):
        if builder.spec.name in results:
            continue
        try:
            change = build_graph(context, builder)
        except Exception as error:
            results[builder.spec.name] = error
        else:
            results[builder.spec.name] = change
            logger.info("%s", change.format_summary())
    if changes := _select_changes(results):
        publish_graphs(context, changes)
    return results


def build_job_graphs(
    context: RunContext,
    options: TuningOptions,
    jobs: Sequence[Job],
    get_scopes: Callable[[Dataset, Dataset], list[Scope]],
    recorder: RunRecorder,
) -> list[Job]:
    """Return `jobs` with a graph for each of `get_scopes(source, target)`, excluding targets whose graphs failed."""
    required_by_target = {
        target.name: _list_required_graphs(options, job, target, get_scopes(job.source, target))
        for job in jobs
        for target in job.targets
    }
    all_required = {key: value for required in required_by_target.values() for key, value in required.items()}
    graphs = _build_required_graphs(context, options, all_required)

    pairs = {}
    graph_sources = {}
    for target_name, required in required_by_target.items():
        with recorder.capture_failure(target_name):
            for key, (dataset, scope) in required.items():
                graph = graphs[key]
                if isinstance(graph, Exception):
                    raise graph
                pairs[key] = graph.get_index_pairs(dataset.unique_class_names[scope.columns])
                recorder.add_graph(target_name, scope.name if dataset.name == target_name else None, graph)
                graph_source = graph.source, graph.model
            graph_sources[target_name] = graph_source

    remaining_jobs = []
    for job in jobs:
        if targets := [target for target in job.targets if target.name in graph_sources]:
            remaining_jobs.append(replace(job, targets=targets, graphs=pairs, graph_sources=graph_sources))
    return recorder.require_nonempty(remaining_jobs)


def _list_required_graphs(options: TuningOptions, job: Job, target: Dataset, scopes: Sequence[Scope]) -> RequiredGraphs:
    required: RequiredGraphs = {}
    if job.base.stop and not options.resolve_for_dataset(target.name).thresholds:  # calibration uses the base graph
        required[job.source.name, job.base.name] = job.source, job.base
    for scope in scopes:
        required[target.name, scope.name] = target, scope
    return required


def _build_required_graphs(
    context: RunContext, options: TuningOptions, required: RequiredGraphs
) -> dict[GraphKey, Graph | Exception]:
    graphs: dict[GraphKey, Graph | Exception] = {}
    specs: dict[GraphKey, GraphSpec] = {}
    datasets = {dataset.name: dataset for dataset, _ in required.values()}
    for name, dataset in datasets.items():
        dataset_options = options.resolve_for_dataset(name)
        scope_names = [scope_name for dataset_name, scope_name in required if dataset_name == name]
        keys = [(name, scope_name) for scope_name in scope_names]
        try:
            if dataset_options.graph:
                graphs |= dict.fromkeys(keys, require_graph(context.workspace, dataset_options.graph))
            else:
                specs_by_scope = create_scope_specs(dataset, scope_names, dataset_options)
                specs |= {(name, scope_name): spec for scope_name, spec in specs_by_scope.items()}
        except (NerpError, OSError) as error:
            graphs |= dict.fromkeys(keys, error)
    results = build_graphs(context, list(specs.values()))
    for key, spec in specs.items():
        result = results[spec.name]
        graphs[key] = result if isinstance(result, Exception) else result.graph
    return graphs


def _select_changes(results: BuildResults) -> list[GraphChange]:
    return [result for result in results.values() if isinstance(result, GraphChange)]


def _raise_failures(results: Mapping[str, GraphChange | Exception], *, include_names: bool) -> None:
    """Raise one `NerpError` with a line for each distinct error in `results`, if there is any."""
    names_by_message = defaultdict(list)
    for name, result in results.items():
        if isinstance(result, Exception):
            names_by_message[format_error(result)].append(name)
    lines = [
        f"{format_truncated_list(names)}: {message}" if include_names else message
        for message, names in names_by_message.items()
    ]
    if lines:
        raise NerpError("\n".join(lines))
