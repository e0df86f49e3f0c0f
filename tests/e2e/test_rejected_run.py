from nerp.store import pruning
from support.system import run_nerp


def test_rejected_command_is_recorded_and_keeps_cached_features(run, animals, workspace):
    run(animals, evidence="base")
    assert run_nerp("run", "nowhere").returncode == 1
    result = run_nerp("table")
    assert (result.returncode, result.stdout) == (1, "")
    assert "'nowhere' is neither a" in result.stderr
    assert not [path for path in pruning.find_prunable_files(workspace, keep=1) if path.suffix != ".lock"]
