"""Convert an image tower to ONNX, by tracing its forward pass."""

import gc
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nerp.backbones.log_levels import suppress_log_warnings
from nerp.backbones.nn.blocks import Attention, Block
from nerp.backbones.nn.strassen import StrassenMlp, split_last_dimension
from nerp.backbones.nn.towers import NO_EDITS, Edits
from nerp.backbones.onnx.engine import Engine, import_onnx_runtime, optimize_model
from nerp.backbones.onnx.quantization import quantize_blocks
from nerp.images.decode import Preprocess
from nerp.utils.hashing import fingerprint

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram

OPSET = 23  # the first with an Attention operator


@dataclass
class OnnxTowers:
    """A backbone's image towers in ONNX Runtime, each converted or read from the cache on first use."""

    key: str
    precision: str
    preprocess: Preprocess
    create_tower: Callable[[], Any]  # returns a new fp32 tower that uses only torch's public operators
    _engines: dict[str, Engine] = field(default_factory=dict)

    def load_engine(self, edits: Edits = NO_EDITS, edits_key: str = "") -> Engine:
        """Return the engine of the tower with `edits`, which `edits_key` identifies in the cache."""
        key = fingerprint(self.key, edits_key) if edits_key else self.key
        if key not in self._engines:
            # Each engine has a copy of all weights, so only one edited tower stays loaded.
            self._engines = {name: engine for name, engine in self._engines.items() if name == self.key}
            self._engines[key] = Engine.load_or_convert(key, self.precision, partial(self._convert_tower, edits))
        return self._engines[key]

    def _convert_tower(self, edits: Edits, output_directory: Path) -> None:
        with TemporaryDirectory(dir=output_directory) as temporary_directory:
            traced_path = Path(temporary_directory, "traced.onnx")
            self._trace_tower(edits).save(traced_path, external_data=True)
            gc.collect()  # frees the trace's copies of the weights before ONNX Runtime allocates more
            optimize_model(traced_path, output_directory)

    def _trace_tower(self, edits: Edits) -> "ONNXProgram":
        tower = self.create_tower()
        for block in prepare_for_tracing(tower, self.precision, self.preprocess):
            has_even_widths = all(width % 2 == 0 for width in block.mlp.up.weight.shape)
            if self.precision == "fp32" and has_even_widths:
                block.mlp = StrassenMlp(block.mlp)
        return trace_image_function(lambda pixels: tower(pixels, edits), self.preprocess, torch.float32, ["features"])


def prepare_for_tracing(tower: Any, precision: str, preprocess: Preprocess) -> list[Block]:
    """Modify `tower` in place for export in `precision`, after which it can only be traced.

    Return its blocks that compute every token.
    """
    blocks = [block for block in getattr(tower, "blocks", ()) if isinstance(block.attention, Attention)]
    if precision == "int8":
        quantize_blocks(blocks, tower, preprocess.size)
    for block in blocks:
        block.attention = partial(_apply_onnx_attention, block.attention)
    return blocks


def _apply_onnx_attention(attention: Attention, x: Tensor, *_: object) -> Tensor:
    """Apply `attention` to `x` with ONNX's operator, which splits the heads itself and so saves four transposes."""
    query, key, value = split_last_dimension(attention.qkv(x), 3)
    head_count = attention.head_count
    return torch.onnx.ops.attention(query, key, value, q_num_heads=head_count, kv_num_heads=head_count)[0]


def trace_image_function(
    function: Callable[[Tensor], Any], preprocess: Preprocess, dtype: torch.dtype, output_names: list[str]
) -> "ONNXProgram":
    """Trace `function` of pixels [B, H, W, 3] of `dtype`, for any B, and store `preprocess` in the metadata."""
    width, height = preprocess.size
    inputs = {"pixels": torch.zeros(2, height, width, 3, dtype=dtype)}
    program = trace_function(function, inputs, output_names, batched=True)
    program.model.metadata_props["preprocess"] = json.dumps(vars(preprocess))
    return program


def trace_function(
    function: Callable[..., Any], inputs: dict[str, Tensor], output_names: list[str], *, batched: bool
) -> "ONNXProgram":
    """Trace `function` on the example `inputs`. If `batched`, their first dimension is dynamic."""

    class FunctionModule(torch.nn.Module):
        def forward(self, tensors: list[Tensor]) -> Any:
            return function(*tensors)

    import_onnx_runtime()  # the exporter may import it, which would leave its telemetry enabled
    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),  # the exporter warns about torch's internals
        suppress_log_warnings("torch.onnx"),
        suppress_log_warnings("onnx_ir"),
    ):
        program = torch.onnx.export(
            FunctionModule().eval(),
            (list(inputs.values()),),
            input_names=list(inputs),
            output_names=output_names,
            opset_version=OPSET,
            dynamic_shapes=([{0: "images"}] * len(inputs),) if batched else None,
            optimize=False,  # ONNX Runtime does the same in a fraction of the time
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    return program
