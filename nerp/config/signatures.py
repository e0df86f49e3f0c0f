"""Turn options into a function's parameters, which Typer shows as flags and Prefect as a deployment's parameters."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from pydantic import Field
from pydantic.fields import FieldInfo

from nerp.config.options import Options


def expand_options[Function: Callable[..., Any]](
    options_class: type[Options], make_annotation: Callable[[str, FieldInfo], Any]
) -> Callable[[Function], Function]:
    """Replace `**overrides` in a function's signature with an optional parameter for each field of `options_class`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD]
        for name, field in get_public_fields(options_class).items():
            annotation = make_annotation(name, field)
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return function

    return decorate


def make_flow_parameter(name: str, field: FieldInfo) -> Any:
    """Return the annotation of `field` as a deployment's parameter. A list also accepts one item, or a string."""
    value_type: Any = field.annotation
    if get_origin(value_type) is list:
        value_type = str | value_type | get_args(value_type)[0]
    return Annotated[value_type | None, Field(description=format_option_help(field))]


def format_option_help(field: FieldInfo) -> str:
    """Return the description of `field`, followed by its default unless the description states that."""
    default = ",".join(map(str, field.default)) if isinstance(field.default, list) else field.default
    description = str(field.description)
    return f"{description} Default: {default}." if default and "by default" not in description else description


def get_public_fields(options_class: type[Options]) -> dict[str, FieldInfo]:
    """Return the fields of `options_class` that have a description, with its own before the inherited ones."""
    fields = options_class.model_fields
    names = [name for base_class in options_class.__mro__ for name in inspect.get_annotations(base_class)]
    return {name: fields[name] for name in names if name in fields and fields[name].description}
