"""The versions of each named graph. A new version inherits the pinned and banned edges of the previous one."""

from typing import Literal

from nerp.data.classes.names import NameIndex
from nerp.errors import NerpError, format_suggestion
from nerp.graph.graph import Graph, GraphChange, make_edge, resolve_class_names
from nerp.store import records
from nerp.store.workspace import Workspace


def find_latest_graph(workspace: Workspace, name: str) -> Graph | None:
    row = records.read_latest_graph(workspace, name)
    return Graph.model_validate(row) if row else None


def require_graph(workspace: Workspace, name: str) -> Graph:
    """Return the latest version of the graph `name`. Raise if `workspace` has none."""
    graph = find_latest_graph(workspace, name)
    if graph is None:
        hint = format_suggestion(name, records.list_graph_names(workspace))
        raise NerpError(f"The workspace has no graph {name!r}{hint}; build one with `nerp graph`.")
    return graph


def commit_graph(workspace: Workspace, graph: Graph) -> GraphChange:
    """Store `graph` as the latest version under its name, with the previous version's pinned and banned edges."""
    with workspace.lock("graphs"):
        previous = find_latest_graph(workspace, graph.name)
        edits = {"pinned": previous.pinned, "banned": previous.banned} if previous else {}
        return _append_version(workspace, graph.model_copy(update=edits), previous)


def edit_edge(
    workspace: Workspace, name: str, action: Literal["pin", "ban", "clear"], first: str, second: str
) -> GraphChange:
    """Apply `action` to the edge between the classes `first` and `second` of the graph `name`."""
    with workspace.lock("graphs"):
        graph = require_graph(workspace, name)
        edited_classes = [class_name for edge in graph.pinned + graph.banned for class_name in edge]
        first, second = resolve_class_names(NameIndex([*graph.classes, *edited_classes]), [first, second], name)
        if first == second:
            raise NerpError(f"An edge must join two different classes, got {first!r} twice.")
        edge = make_edge(first, second)
        pinned = set(graph.pinned) - {edge}
        banned = set(graph.banned) - {edge}
        if action == "pin":
            pinned.add(edge)
        elif action == "ban":
            banned.add(edge)
        edits = {"pinned": tuple(sorted(pinned)), "banned": tuple(sorted(banned))}
        return _append_version(workspace, graph.model_copy(update=edits), graph)


def _append_version(workspace: Workspace, graph: Graph, previous: Graph | None) -> GraphChange:
    """Append `graph` to the records, unless it equals `previous` except for its version number."""
    if previous and graph.model_copy(update={"version": previous.version}) == previous:
        return GraphChange(previous, previous)
    version = records.append_graph(workspace, graph.model_dump() | {"edges": graph.edges, "digest": graph.digest})
    return GraphChange(graph.model_copy(update={"version": version}), previous)
