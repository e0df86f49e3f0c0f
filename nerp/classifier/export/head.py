"""Trace the classifier's NumPy code into the ONNX nodes that map image features to the model's outputs."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from onnx.compose import add_prefix_graph
from torch import Tensor

from nerp.backbones.onnx.conversion import trace_function
from nerp.classifier.export.tracing import TracedArray, make_indexable
from nerp.classifier.serialization import SavedModel
from nerp.correctors.base import Decision
from nerp.correctors.nerp.corrector import Nerp
from nerp.correctors.nerp.edges import NeighbourTable
from nerp.correctors.nerp.flip import passes_gates
from nerp.features import Features

OUTPUTS = ["label", "probabilities", "unknown"]  # class indices [N], [N, C], and out-of-distribution flags [N]


def append_head(graph: onnx.GraphProto, saved: SavedModel, threshold: float) -> None:
    """Replace the outputs of `graph`, the tuned and optionally the frozen features, by the `OUTPUTS` of `saved`.

    The NumPy code calls `len` on its batch, so it is traced for one image, and an ONNX Scan node loops over the batch.
    """
    corrector = make_indexable(saved.corrector)
    detector = make_indexable(saved.detector)

    def classify_image(*features: Tensor) -> tuple[Tensor, ...]:
        batches: list[Any] = [TracedArray(feature[None]) for feature in features]
        output = saved.head(Features.from_arrays(batches[0], batches[-1], None, None, ""))
        decision = _trace_flip(corrector, output.logits) if isinstance(corrector, Nerp) else corrector.predict(output)
        unknown = detector.compute_scores(output.embeddings) > threshold if detector else decision.labels < 0
        results: Any = decision.labels, decision.compute_probabilities(), unknown
        return tuple(result.tensor[0] for result in results)

    examples = {value.name: torch.zeros(value.type.tensor_type.shape.dim[1].dim_value) for value in graph.output}
    body = add_prefix_graph(trace_function(classify_image, examples, OUTPUTS, batched=False).model_proto.graph, "head.")
    graph.node.append(helper.make_node("Scan", list(examples), OUTPUTS, body=body, num_scan_inputs=len(examples)))
    del graph.output[:]
    shapes: Any = ["images"], ["images", len(saved.head)], ["images"]
    for name, value, shape in zip(OUTPUTS, body.output, shapes, strict=True):
        graph.output.append(helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, shape))


def _trace_flip(nerp: Nerp, logits: Any) -> Decision:
    """Compute `flip` on `logits` without its input validation and row filtering, which cannot be traced."""
    deltas = np.broadcast_to(nerp.delta, nerp.pairs.shape).ravel()
    table = make_indexable(NeighbourTable.from_pairs(len(nerp.prior), nerp.pairs, deltas, nerp.find_enabled_edges()))
    original = logits.argmax(1)
    neighbours = table.classes[original]
    max_margins = table.deltas[original]
    margins = logits.max(axis=1, keepdims=True) - np.take_along_axis(logits, neighbours, axis=1)
    can_flip = margins <= max_margins
    passes = passes_gates(logits, nerp.min_entropy, nerp.max_confidence, nerp.rule)
    if passes is not None and nerp.rule == "or":
        can_flip = can_flip | (passes[:, None] & ~np.isnan(max_margins))
    elif passes is not None:
        can_flip = can_flip & passes[:, None]
    closest = np.where(can_flip, margins, np.inf).argmin(axis=1, keepdims=True)
    flipped = np.take_along_axis(neighbours, closest, axis=1)[:, 0]
    return Decision(np.where(can_flip.any(axis=1), flipped, original), logits)
