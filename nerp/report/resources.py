"""Load the templates, scripts, styles and queries in a package's `assets` directory."""

from functools import partial
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined


def read_asset(name: str, package: str = "nerp.report") -> str:
    return files(package).joinpath("assets", name).read_text(encoding="utf-8")


def create_environment(package: str = "nerp.report") -> Environment:
    """Create an autoescaping Jinja environment for the templates of `package`."""
    loader = FunctionLoader(partial(read_asset, package=package))
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
