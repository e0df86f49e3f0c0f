"""One version of a named graph. Graph records store the field names of `Graph` and `Answer`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from nerp.data.classes.names import NameIndex
from nerp.errors import NerpError, format_suggestion, format_truncated_list
from nerp.utils.arrays import Ints
from nerp.utils.hashing import fingerprint

Edge = tuple[str, str]  # in sorted order
GraphSource = Literal["embedding", "llm", "imported"]


def make_edge(first: str, second: str) -> Edge:
    return min(first, second), max(first, second)


class Answer(BaseModel):
    """The confusable classes of one class."""

    class_name: str
    named: tuple[str, ...]  # most confusable first
    raw: str | None = None  # the LLM's reply, if the source is an LLM
    dropped_unknown: int = 0
    dropped_repeated: int = 0
    dropped_self: int = 0


class Graph(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    version: int = 0
    classes: tuple[str, ...]  # unique and sorted, so that the graph is independent of the class order
    source: GraphSource
    model: str | None = None
    prompt_hash: str | None = None
    answers: tuple[Answer, ...]
    pinned: tuple[Edge, ...] = ()
    banned: tuple[Edge, ...] = ()
    classes_file: str | None = None
    pairs_file: str | None = None
    settings: str = "{}"  # the options that a refresh uses, as JSON

    @property
    def edges(self) -> list[Edge]:
        """The answers' edges and the pinned edges whose classes exist, minus the banned edges."""
        answer_edges = {make_edge(answer.class_name, name) for answer in self.answers for name in answer.named}
        classes = set(self.classes)
        pinned_edges = {edge for edge in self.pinned if classes.issuperset(edge)}
        return sorted((answer_edges | pinned_edges) - set(self.banned))

    @property
    def digest(self) -> str:
        """The content hash. Results that were computed with a different digest are stale."""
        return fingerprint(self.classes, self.edges, self.source, self.model)

    def get_index_pairs(self, classes: Sequence[str]) -> Ints:
        """Return the edges of the subgraph on `classes`, as pairs of indices into `classes`, [P, 2]."""
        names = resolve_class_names(NameIndex(self.classes), classes, self.name)
        indices = {name: index for index, name in enumerate(names)}
        pairs = [
            sorted((indices[first], indices[second]))
            for first, second in self.edges
            if first in indices and second in indices
        ]
        return np.array(sorted(pairs), dtype=np.int64).reshape(-1, 2)


def resolve_class_names(index: NameIndex, names: Sequence[str], graph_name: str) -> list[str]:
    """Return the canonical spelling in `index` of each of `names`. Raise if one has no match."""
    unknown_names = [name for name in names if index.find_name(name) is None]
    if unknown_names:
        hint = format_suggestion(unknown_names[0], index.names)
        raise NerpError(f"The graph {graph_name} has no class {format_truncated_list(unknown_names)}{hint}.")
    return [index.find_name(name) or name for name in names]


@dataclass(frozen=True)
class GraphChange:
    """A graph and its previous version, which are equal if nothing changed."""

    graph: Graph
    previous: Graph | None

    def compute_differences(self) -> dict[str, list[str]]:
        """Return the added and removed classes and edges by header, omitting empty lists."""
        if self.previous is None:
            return {}
        old_classes = set(self.previous.classes)
        new_classes = set(self.graph.classes)
        old_edges = set(map(" – ".join, self.previous.edges))
        new_edges = set(map(" – ".join, self.graph.edges))
        differences = {
            "Added classes": new_classes - old_classes,
            "Removed classes": old_classes - new_classes,
            "Added edges": new_edges - old_edges,
            "Removed edges": old_edges - new_edges,
        }
        return {header: sorted(items) for header, items in differences.items() if items}

    def format_summary(self) -> str:
        graph = self.graph
        source = f"{graph.source} ({graph.model})" if graph.model else graph.source
        status = "unchanged" if self.previous == graph else "new"
        dropped_count = sum(
            answer.dropped_unknown + answer.dropped_repeated + answer.dropped_self for answer in graph.answers
        )
        suffix = f", {dropped_count} invalid names dropped" if dropped_count else ""
        return (
            f"Graph {graph.name}, version {graph.version} ({status}): {len(graph.classes)} classes, "
            f"{len(graph.edges)} edges, source {source}{suffix}"
        )
