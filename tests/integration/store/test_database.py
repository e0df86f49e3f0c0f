import os
import shutil

import pytest

from nerp.store import database
from nerp.store.workspace import Workspace
from support.system import query_rows


@pytest.mark.parametrize("follow_symlinks", [False, True])
def test_workspace_works_after_move_to_special_character_path(run, animals, workspace, tmp_path, follow_symlinks):
    run(animals)
    new_root = shutil.copytree(workspace.root, tmp_path / "it's [a] seed=7 *copy", symlinks=not follow_symlinks)
    shutil.rmtree(workspace.root)
    database.refresh_snapshot(Workspace(new_root))
    assert query_rows(new_root, "SELECT count(*), max(seed) FROM predictions") == [(48, 1)]
    assert run(animals, workspace=new_root).work == {}


def test_deleted_snapshot_is_rebuilt_from_intact_records(run, animals, workspace, caplog):
    first_run = run(animals)
    run(animals)
    shutil.rmtree(workspace.snapshots)
    for table_name in ("scores", "predictions"):
        os.truncate(workspace.records / "runs" / first_run.report.run_id / f"{table_name}.parquet", 100)
    database.refresh_snapshot(workspace)
    assert query_rows(workspace.root, "SELECT count(*), (SELECT count(*) FROM predictions) FROM results") == [(8, 48)]
    assert "scores.parquet is damaged" in caplog.text
