"""The specification of a graph to build: its classes, its source and its settings."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nerp import prompts
from nerp.config.options import GraphOptions, TuningOptions
from nerp.data.classes.class_list import read_class_names
from nerp.data.classes.names import disambiguate_names
from nerp.data.dataset import Dataset
from nerp.errors import NerpError
from nerp.graph import versions
from nerp.graph.class_source import ClassSource
from nerp.graph.graph import Answer, Graph, GraphSource
from nerp.graph.llm import vllm
from nerp.graph.pair_files import read_pairs
from nerp.store import database
from nerp.store.workspace import Workspace

logger = logging.getLogger(__name__)

# The name of a graph that a run builds contains a slash, so it never collides with a user-defined name.
USER_GRAPH_NAME = re.compile(r"[^/]{1,100}")
STORED_OPTIONS = {"graph_source", "neighbours", "domain", "backbone", "pretrained"}
# `vllm_args` is excluded: it can make vLLM execute code, and a workspace may be untrusted.
STORED_LLM_OPTIONS = {
    "llm_url",
    "llm_model",
    "llm_max_tokens",
    "vllm_tensor_parallel",
    "vllm_quantization",
    "vllm_memory_share",
}
LATEST_RUN_SQL = """
SELECT options, folder FROM graphs_used JOIN runs USING (run_id) JOIN scores USING (run_id, dataset)
WHERE graphs_used.name = $1 AND dataset = $2 ORDER BY finished_at DESC LIMIT 1
"""


@dataclass(frozen=True)
class GraphSpec:
    name: str
    classes: tuple[str, ...]
    domain: str
    options: GraphOptions
    classes_file: str | None = None
    pairs_file: str | None = None
    imported_answers: tuple[Answer, ...] = ()
    class_source: ClassSource | None = None  # set, with `scope`, for a dataset's graph
    scope: str | None = None

    @property
    def source(self) -> GraphSource:
        if self.pairs_file:
            return "imported"
        if self.options.graph_source != "auto":
            return self.options.graph_source
        return "llm" if self.options.llm_url or vllm.is_installed(self.options.vllm_env) else "embedding"

    @property
    def settings(self) -> str:
        """The JSON settings that a refresh uses. An LLM graph keeps that source even if no URL is set then."""
        settings = self.options.model_dump(include=STORED_OPTIONS, exclude_defaults=True)
        if self.class_source:
            settings["scope"] = self.scope
            settings["dataset"] = self.class_source.model_dump(mode="json", exclude_defaults=True)
        if self.source == "llm":
            settings |= self.options.model_dump(include=STORED_LLM_OPTIONS, exclude_none=True)
            settings["graph_source"] = "llm"
        return json.dumps(settings, sort_keys=True)


def create_scope_specs(dataset: Dataset, scopes: Sequence[str], options: TuningOptions) -> dict[str, GraphSpec]:
    """Return a graph specification for each of `scopes` of `dataset`, by scope name."""
    return _create_dataset_specs(dataset, ClassSource.from_dataset(dataset, options), scopes, options, options.pairs)


def create_file_spec(
    workspace: Workspace, name: str, classes_file: Path | None, pairs_file: Path | None, overrides: Mapping[str, Any]
) -> GraphSpec:
    """Return the specification of the user-defined graph `name`. Omitted files default to the stored version's."""
    if not USER_GRAPH_NAME.fullmatch(name):
        raise NerpError(f"A graph's name must have 1 to 100 characters and no slash, got {name!r}.")
    previous = versions.find_latest_graph(workspace, name) if classes_file else versions.require_graph(workspace, name)
    if previous and previous.pairs_file and not _has_source_override(overrides):
        pairs_file = pairs_file or Path(previous.pairs_file)
    options = _load_options(previous, overrides)

    # The paths are not resolved, so that a refresh follows a retargeted symlink.
    classes_file = (classes_file or Path(str(previous and previous.classes_file))).expanduser().absolute()
    pairs_file = pairs_file and pairs_file.expanduser().absolute()
    classes = tuple(sorted(disambiguate_names(read_class_names(classes_file))))
    return GraphSpec(
        name=name,
        classes=classes,
        domain=options.domain or prompts.get_phrase("domain", None),
        options=options,
        classes_file=str(classes_file),
        pairs_file=str(pairs_file) if pairs_file else None,
        imported_answers=read_pairs(pairs_file, classes, name) if pairs_file else (),
    )


def create_refresh_spec(
    workspace: Workspace, name: str, overrides: Mapping[str, Any], dataset_cache: dict[ClassSource, Dataset]
) -> GraphSpec | None:
    """Return the specification of the stored graph `name` over its current classes, or None if they are missing."""
    if USER_GRAPH_NAME.fullmatch(name):
        return create_file_spec(workspace, name, None, None, overrides)
    previous = versions.require_graph(workspace, name)
    if previous.settings == "{}":
        previous = previous.model_copy(update={"settings": _recover_legacy_settings(workspace, previous)})
    settings = json.loads(previous.settings)
    if "dataset" not in settings:
        logger.warning("Skipping the graph %s: no run records its dataset.", name)
        return None

    class_source = ClassSource.model_validate(settings["dataset"])
    pairs_path = Path(previous.pairs_file) if previous.pairs_file else None
    for path in (class_source.path, pairs_path):
        if path and not path.exists():
            logger.warning("Skipping the graph %s: %s does not exist.", name, path)
            return None
    if class_source not in dataset_cache:
        dataset_cache[class_source] = class_source.load_dataset(workspace.cache)
    scope = settings["scope"]
    options = _load_options(previous, overrides)
    specs = _create_dataset_specs(dataset_cache[class_source], class_source, [scope], options, pairs_path)
    return replace(specs[scope], name=name)


def _create_dataset_specs(
    dataset: Dataset, class_source: ClassSource, scopes: Sequence[str], options: GraphOptions, pairs_path: Path | None
) -> dict[str, GraphSpec]:
    names = dataset.unique_class_names
    names_by_scope = {"base": names[: dataset.base_count], "novel": names[dataset.base_count :], "all": names}
    answers = read_pairs(pairs_path, names, dataset.name, skip_unknown=True) if pairs_path else ()
    pairs_file = str(pairs_path.absolute()) if pairs_path else None
    # Each pairs file gets separate graphs, so that using one does not mark another's results as stale.
    name_suffix = f" from {pairs_file}" if pairs_file else ""
    return {
        scope: GraphSpec(
            name=f"{dataset.name}/{scope}{name_suffix}",
            classes=tuple(sorted(set(names_by_scope[scope]))),
            domain=options.domain or prompts.get_phrase("domain", dataset.standard_name),
            options=options,
            pairs_file=pairs_file,
            imported_answers=_restrict_answers(answers, set(names_by_scope[scope])),
            class_source=class_source,
            scope=scope,
        )
        for scope in scopes
    }


def _restrict_answers(answers: Sequence[Answer], classes: set[str]) -> tuple[Answer, ...]:
    """Remove every name that is not in `classes` from `answers`."""
    return tuple(
        Answer(class_name=answer.class_name, named=tuple(name for name in answer.named if name in classes))
        for answer in answers
        if answer.class_name in classes
    )


def _recover_legacy_settings(workspace: Workspace, graph: Graph) -> str:
    """Reconstruct the settings of `graph` from the latest run on its dataset, since 0.2.0 stored none."""
    dataset_name, _, scope = graph.name.rpartition("/")
    runs = database.run_query(workspace, LATEST_RUN_SQL, [graph.name, dataset_name]).to_pylist()
    if not runs:
        return "{}"
    options = json.loads(runs[0]["options"])
    dataset_options = options.get("datasets", {}).get(dataset_name, {})
    options |= {key: value for key, value in dataset_options.items() if value}
    paths = {key: Path(options[key]).absolute() for key in ("classes", "data_root") if options.get(key)}
    if runs[0]["folder"]:
        class_source = ClassSource(location=runs[0]["folder"], classes_file=paths.get("classes"))
    else:
        class_source = ClassSource(location=dataset_name, data_root=paths["data_root"])
    settings = {key: options[key] for key in STORED_OPTIONS | STORED_LLM_OPTIONS if options.get(key)}
    settings |= {"graph_source": graph.source, "scope": scope, "dataset": class_source.model_dump(mode="json")}
    return json.dumps(settings)


def _load_options(previous: Graph | None, overrides: Mapping[str, Any]) -> GraphOptions:
    """Merge, in decreasing precedence, `overrides`, the settings stored in `previous`, and the environment."""
    settings = json.loads(previous.settings) if previous else {}
    values = {name: value for name, value in settings.items() if name in STORED_OPTIONS | STORED_LLM_OPTIONS}
    if _has_source_override(overrides):
        values.pop("graph_source", None)
    values |= {name: value for name, value in overrides.items() if value is not None}
    return GraphOptions.load(**values)


def _has_source_override(overrides: Mapping[str, Any]) -> bool:
    return bool(overrides.get("llm_url") or overrides.get("graph_source"))
