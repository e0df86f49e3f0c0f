import inspect

import pytest

import nerp
from nerp import api
from nerp.config.options import FitOptions


def test_fit_signature_matches_fit_options():
    parameters = inspect.signature(nerp.fit).parameters
    assert parameters.keys() == {"out", *FitOptions.model_fields}
    assert {parameter.default for parameter in parameters.values()} == {None}


def test_fit_forwards_every_keyword(monkeypatch):
    def raise_overrides(out, overrides):
        raise RuntimeError(overrides)

    monkeypatch.setattr(api, "run_fit", raise_overrides)
    keywords = {name: object() for name in FitOptions.model_fields}
    with pytest.raises(RuntimeError) as error:
        nerp.fit(**keywords)
    assert error.value.args == (keywords,)
