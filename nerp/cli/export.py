"""The `nerp export` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nerp.cli.flags import make_cli_option
from nerp.config.options import DEFAULT_UNKNOWN_RATE, EncoderOptions, SavedModelOptions
from nerp.config.signatures import expand_options
from nerp.errors import NerpError

app = typer.Typer()


@app.command()
@expand_options(SavedModelOptions, make_cli_option)
def export(
    model: Annotated[Path, typer.Argument(help="A model directory from `nerp fit`.")],
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    unknown_rate: Annotated[float, typer.Option(help="As for `nerp predict`.")] = DEFAULT_UNKNOWN_RATE,
    **overrides: Any,
) -> None:
    """Write the image tower and the corrector as one ONNX model, in fp32 or with --precision int8."""
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise NerpError(f"--out must be a .onnx file, got {out}.")
    from nerp.classifier.export.model import export_model

    export_model(
        model,
        out,
        EncoderOptions.load(**overrides),
        unknown_rate=unknown_rate,
        backbone=overrides.get("backbone"),
        pretrained=overrides.get("pretrained"),
    )
    print(f"Wrote {out} ({out.stat().st_size / 1e6:,.0f} MB); it needs only onnxruntime and Pillow.")
