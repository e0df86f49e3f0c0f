"""Options as command-line flags, and the headings under which `--help` lists them."""

from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from nerp.config.signatures import format_option_help

OPTIONS_BY_HEADING = {
    "Protocol": "protocol source seeds limit evidence ablations name",
    "Data": "train classes pool pool_size class_balance data_root shots validation seed",
    "Backbone": "backbone pretrained",
    "Tuning": "tuner checkpoint arrays epochs template set",
    "Correction": "corrector calibration tau delta min_entropy max_confidence rule",
    "Priors": "prior text_prior image_prior neutral_prompt neutral_context mean_image",
    "Confusion graph": "graph pairs graph_source neighbours domain",
    "LLM": "llm_url llm_model llm_concurrency llm_timeout llm_retries llm_max_tokens",
    "Managed vLLM": "vllm_env vllm_tensor_parallel vllm_quantization vllm_memory_share vllm_args",
    "Hardware": "device precision scheduler",
    "Workspace": "workspace config",
}
HEADING_BY_OPTION = {name: heading for heading, names in OPTIONS_BY_HEADING.items() for name in names.split()}


def make_cli_option(name: str, field: FieldInfo) -> Any:
    """Return the annotation of `field` as a Typer option."""
    value_type: Any = list[str] if get_origin(field.annotation) is list else field.annotation
    option = typer.Option(help=format_option_help(field), show_default=False, rich_help_panel=HEADING_BY_OPTION[name])
    return Annotated[value_type | None, option]


class GroupedHelpCommand(TyperCommand):
    """Lists options under their headings. Typer does that only in its rich help, which is slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows_by_heading: dict[str, list[Any]] = {name: [] for name in ("Arguments", "Options", *OPTIONS_BY_HEADING)}
        for parameter in sorted(self.get_params(ctx), key=_get_sort_index):
            default_heading = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if row := parameter.get_help_record(ctx):
                rows_by_heading[_get_heading(parameter) or default_heading].append(row)
        for heading, rows in rows_by_heading.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _get_heading(parameter: Any) -> str | None:
    return getattr(parameter, "rich_help_panel", None)


def _get_sort_index(parameter: Any) -> int:
    """Order the options with a heading as in `OPTIONS_BY_HEADING`, and leave the command's own as declared."""
    return list(HEADING_BY_OPTION).index(parameter.name) if _get_heading(parameter) else -1
