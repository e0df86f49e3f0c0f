"""A flow without a Prefect server."""

from pathlib import Path
from unittest import mock

import pytest

from nerp.config import options
from nerp.errors import NerpError
from support.system import query_rows


@pytest.mark.parametrize("flow_name", ["run", "fit"])
def test_flow_reads_settings_and_dataset_once(run, fit, animals, caplog, flow_name):
    Path("nerp.toml").write_text("shots = 2")
    (animals / "train/ant/notes.txt").write_text("Each read of the dataset warns of this file.")
    with mock.patch.object(options, "read_config", wraps=options.read_config) as read_config:
        if flow_name == "run":
            run(animals, evidence="base")
        else:
            fit(train=animals, corrector="none")
    assert read_config.call_count == 1
    assert sum(".txt" in message for message in caplog.messages) == 1


def test_invalid_dataset_is_recorded_only_in_existing_workspace(run, workspace):
    for root in ("new", workspace.root):
        with pytest.raises(NerpError, match="'nowhere' is neither"):
            run("nowhere", workspace=root)
    assert not Path("new").exists()
    sql = "SELECT status, dataset FROM runs JOIN failures USING (run_id)"
    assert query_rows(workspace.root, sql) == [("failed", "nowhere")]


def test_invalid_device_is_recorded_in_new_workspace(run, animals):
    with pytest.raises(NerpError, match="cuda:99"):
        run(animals, device="cuda:99")
    assert query_rows("nerp-work", "SELECT status FROM runs") == [("failed",)]
