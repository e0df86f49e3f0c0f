import shutil

from support.system import run_nerp


def test_prune_frees_reported_size(run, animals, workspace):
    run(animals, tuner="coop", epochs=1)
    removed_run = run(animals, tuner="maple", epochs=1)
    shutil.rmtree(workspace.records / "runs" / removed_run.report.run_id)
    feature_files = set(workspace.cache.glob("features/*/*.parquet"))

    usage_report = run_nerp("cache").stdout
    assert "cache/features" in usage_report
    assert run_nerp("cache", "--prune").stdout == f"Freed {usage_report.rpartition('--prune frees ')[2]}"
    assert set(workspace.cache.glob("features/*/*.parquet")) < feature_files
    assert run(animals, tuner="coop", epochs=1).work == {}
