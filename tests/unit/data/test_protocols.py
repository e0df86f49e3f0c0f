from pathlib import Path

import pytest

from nerp.config.options import FitOptions, RunOptions
from nerp.data import protocols, sampling
from nerp.errors import NerpError
from support import fakes
from support.datasets import write_manifest


def test_scopes_follow_base_column(animals):
    class_file = write_manifest(Path("classes.csv"), "name,base", [(name, name == "eel") for name in fakes.CLASSES])
    dataset = protocols.open_run_dataset(str(animals), RunOptions(classes=class_file))
    scopes = protocols.get_evaluation_scopes("base-to-novel", dataset, dataset)
    assert [(scope.start, scope.stop) for scope in scopes] == [(0, 1), (1, 6), (0, 6)]
    shots, _ = sampling.sample_shots(dataset, class_count=scopes[0].stop, shot_count=2, seed=1)
    assert [Path(path).parent.name for path in shots.paths] == ["eel", "eel"]
    write_manifest(class_file, "name,base", [(name, True) for name in fakes.CLASSES])
    with pytest.raises(NerpError, match="some as novel"):
        protocols.open_run_dataset(str(animals), RunOptions(classes=class_file))


def test_similar_table_name_logs_warning(tmp_path, caplog):
    fakes.create_standard_dataset(tmp_path / "data", "imagenet_a")
    birds = fakes.create_directory_dataset(Path("birds"), ["ant", "bee"], train=1, test=1)
    Path("nerp.toml").write_text("[datasets.Birds]\nepochs = 1\n[datasets.imagenet_r]\nepochs = 1")
    FitOptions.load(train=birds).resolve_for_training_data()
    for name in ("birds", "imagenet_a"):
        protocols.open_run_dataset(name, RunOptions.load())
    assert caplog.messages == ["[datasets.Birds] does not apply to 'birds'; rename it if it should."] * 2
