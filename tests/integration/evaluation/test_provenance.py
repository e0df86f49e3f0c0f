"""Summaries average only the seeds of runs with identical inputs."""

import json
import shutil
from pathlib import Path

import pytest
from scipy import stats

from nerp.store import database
from support import fakes
from support.system import query_rows

BASE_EVIDENCE = {"evidence": "base"}


@pytest.fixture
def get_seed_counts(workspace):
    """Return a function that queries the seed count of each uncorrected row of `dataset_summary`."""
    sql = "SELECT seeds FROM dataset_summary WHERE corrector = 'none' ORDER BY 1"
    return lambda: [count for (count,) in query_rows(workspace.root, sql)]


def test_edited_class_list_excludes_old_results(run, animals, get_seed_counts, workspace):
    names = {name: name for name in fakes.CLASSES}
    Path("classes.json").write_text(json.dumps(names))
    run(animals, classes="classes.json")
    Path("classes.json").write_text(json.dumps(names | {"fox": "vixen"}))
    run(animals, classes="classes.json", seeds=[2], **BASE_EVIDENCE)
    assert get_seed_counts() == [1]
    assert query_rows(workspace.root, "SELECT count(*) FROM dataset_summary WHERE evidence = 'pool'") == [(0,)]
    assert query_rows(workspace.root, "SELECT count(*) FROM results WHERE evidence = 'pool'") == [(2,)]

    shutil.copy("classes.json", "copy.json")
    run(animals, classes="copy.json", seeds=[3], **BASE_EVIDENCE)
    assert get_seed_counts() == [2]


@pytest.mark.slow
def test_changed_dataset_resets_seed_count(run, animals, get_seed_counts):
    run(animals, **BASE_EVIDENCE)
    fakes.create_directory_dataset(animals, ["yak", "zebra"])
    run(animals, seeds=[2], **BASE_EVIDENCE)
    assert get_seed_counts() == [1]
    fakes.draw_image(animals / "test/ant/test0.png", label=5)
    run(animals, seeds=[3], **BASE_EVIDENCE)
    assert get_seed_counts() == [1]


@pytest.mark.parametrize("pattern", ["model.safetensors", "seed{seed}.safetensors"])
@pytest.mark.slow
def test_replaced_checkpoint_resets_seed_count(run, animals, get_seed_counts, pattern):
    trained = run(animals, tuner="coop", epochs=1, seeds=[1, 2], workspace="training", **BASE_EVIDENCE)
    (first,), (second,) = trained.rows("file", "models")

    def copy_checkpoint(file, *seeds):
        for seed in seeds:
            shutil.copy(file, pattern.format(seed=seed))

    copy_checkpoint(first, 1)
    run(animals, checkpoint=pattern, **BASE_EVIDENCE)
    copy_checkpoint(second if "{" in pattern else first, 2)
    run(animals, checkpoint=pattern, seeds=[2], **BASE_EVIDENCE)
    assert get_seed_counts() == [2]
    copy_checkpoint(second, 1, 2, 3)
    run(animals, checkpoint=pattern, seeds=[3], **BASE_EVIDENCE)
    assert get_seed_counts() == [1]


@pytest.mark.slow
def test_only_matching_dataset_options_affect_provenance(run, animals, get_seed_counts):
    run(animals, **BASE_EVIDENCE)
    Path("nerp.toml").write_text('[datasets.other]\ntemplate = "a sketch of {}."')
    run(animals, seeds=[2], **BASE_EVIDENCE)
    assert get_seed_counts() == [2]
    Path("nerp.toml").write_text('[datasets.animals]\ntemplate = "a sketch of {}."')
    run(animals, seeds=[3], **BASE_EVIDENCE)
    assert get_seed_counts() == [1]


@pytest.mark.slow
def test_summary_separates_different_settings(run, animals, tiny_clip, workspace):
    Path("nerp.toml").write_text('evidence = "base"')
    for overrides in ({}, {"limit": 2, "ablations": True}, {"seeds": [2]}):
        run(animals, **overrides)
    rows = query_rows(workspace.root, "SELECT settings, method, seeds FROM summary")
    methods = ["", " + NeRP (base labels)", " + blend (no images)", " + blend (base labels)"]
    assert rows == [
        (f"backbone={tiny_clip}, {limit}precision=fp32, shots=4", f"Zero-shot{method}", count)
        for limit, count in (("", 2), ("limit=2, ", 1))
        for method in methods
    ]


def test_seed_interval_uses_student_t(workspace):
    quantiles = database.run_query(workspace, "SELECT student_t(df) AS t FROM range(1, 200) AS degrees(df)")[
        "t"
    ].to_pylist()
    assert quantiles == pytest.approx(stats.t.ppf(0.975, range(1, 200)), abs=1e-3)
    sql = "SELECT reach_over_seeds(gain, 0) AS reach FROM (VALUES (1.0), (2.0), (6.0)) AS seeds(gain)"
    assert database.run_query(workspace, sql)["reach"][0].as_py() == pytest.approx(4.3027 * stats.sem([1, 2, 6]))
