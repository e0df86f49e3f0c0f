import shutil

import pytest

from nerp.config.options import EncoderOptions
from nerp.errors import NerpError
from nerp.pipeline.context import RunContext
from nerp.store import pruning


def test_pruning_deletes_only_features_of_removed_runs(run, animals, workspace):
    coop_options = {"tuner": "coop", "epochs": 1}
    maple_options = {"tuner": "maple", "epochs": 1}
    run(animals, **coop_options)
    maple_run = run(animals, **maple_options)
    assert pruning.prune_cache(workspace, keep=None) == 0

    shutil.rmtree(workspace.records / "runs" / maple_run.report.run_id)
    assert pruning.prune_cache(workspace, keep=None) > 0
    assert run(animals, **coop_options).work == {}
    repeated_work = run(animals, **maple_options).work
    assert repeated_work["images encoded"] > 0
    assert "training steps" not in repeated_work

    assert pruning.prune_cache(workspace, keep=1) > 0
    assert run(animals, **maple_options).work == {}


def test_pruning_is_rejected_during_run(workspace):
    context = RunContext(EncoderOptions(workspace=workspace.root))
    with pytest.raises(NerpError, match="A run is using"):
        pruning.prune_cache(workspace, keep=0)
    context.close()
    assert pruning.prune_cache(workspace, keep=0) == 0
