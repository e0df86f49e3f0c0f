from pathlib import Path

import pytest

from nerp.config.options import GraphOptions, RunOptions
from nerp.errors import NerpError


def test_precedence_is_flags_then_environment_then_file(monkeypatch):
    Path("nerp.toml").write_text('\ufeffshots = 1\nlimit = 1\ndata-root = "here"\nseeds = [4]\n[set]\nrate = 0.1\n')
    monkeypatch.setenv("NERP_SHOTS", "2")
    monkeypatch.setenv("NERP_LIMIT", "2")
    monkeypatch.setenv("NERP_SEEDS", "5,6")
    options = RunOptions.load(shots=3, limit=None)
    assert (options.shots, options.limit, options.data_root, options.seeds) == (3, 2, Path("here"), [5, 6])
    assert options.recipe_overrides == {"rate": "0.1"}
    assert GraphOptions.load().neighbours == 3  # it ignores the keys of other commands
    Path("nerp.toml").write_text("shot = 1")
    with pytest.raises(NerpError, match="did you mean 'shots'"):
        RunOptions.load()


def test_flag_or_set_overrides_dataset_table(monkeypatch):
    Path("nerp.toml").write_text('epochs = 1\ntemplate = "all {}"\n[datasets.birds]\ntemplate = "own {}"')

    def load_recipe_overrides(**flags):
        return RunOptions.load(**flags).resolve_for_dataset("data/birds").recipe_overrides

    assert load_recipe_overrides() == {"epochs": 1, "template": "own {}"}
    assert load_recipe_overrides(template="flag {}", set=["epochs=3"]) == {"epochs": "3", "template": "flag {}"}
    monkeypatch.setenv("NERP_TEMPLATE", "variable {}")
    assert load_recipe_overrides()["template"] == "variable {}"
    assert load_recipe_overrides(set=["template=flag {}"])["template"] == "flag {}"
    Path("nerp.toml").write_text('[datasets.birds]\ntemplates = "own {}"')
    with pytest.raises(NerpError, match="did you mean 'template'"):
        RunOptions.load()
