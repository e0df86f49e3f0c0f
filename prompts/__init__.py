"""Class templates, neutral prompts and the LLM's prompt, as data."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

TEMPLATE_SETS = ("dataset", "ensemble", "tcp_frozen", "tcp_tuned")


def read_prompt_file(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def get_phrase(key: str, dataset: str | None) -> str:
    """Return the entry `key` of `templates.toml` for a standard `dataset`, or the default for any other."""
    return {**_load_templates()["default"], **_load_templates()["datasets"].get(dataset, {})}[key]


def get_templates(name_or_template: str, dataset: str | None) -> tuple[str, ...]:
    """Return the template set named `name_or_template`, or else that template alone."""
    if name_or_template == "ensemble":
        return tuple(_load_templates()["ensemble"])
    return (get_phrase(name_or_template, dataset) if name_or_template in TEMPLATE_SETS else name_or_template,)


def fill_template(template: str, name: str) -> str:
    return template.replace("{}", name.replace("_", " "))


@cache
def _load_templates() -> dict[str, Any]:
    return tomllib.loads(read_prompt_file("templates.toml"))
