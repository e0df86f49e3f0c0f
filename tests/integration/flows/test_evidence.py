"""Each corrector uses only the evidence that its row names."""

import json
import shutil

import numpy as np
import pytest

from nerp.data.catalog import CATALOG
from support import fakes

ALL_EVIDENCE = "base,pool,novel-val,test-pool"


def get_decisions(result, where="true"):
    """Return the calibrations and flips of `result`, excluding all that depends on the test labels."""
    return (
        result.rows("scope, path, original_label", "predictions"),
        result.rows("corrector, evidence, scope, path, label, margin, prior_gap", "flips", where),
        result.rows("evidence, scope, tau, delta, intercept, edges, support", "calibrations", where),
        result.rows("evidence, scope, from_class, to_class, delta", "calibration_edges", where),
    )


@pytest.fixture
def large_dataset(tmp_path):
    """A dataset that is large enough for the pool head to flip predictions."""
    return fakes.create_directory_dataset(tmp_path / "large", train=24, test=12)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="zeroshot"),
        pytest.param({"tau": -50.0, "delta": 50.0}, id="fixed", marks=pytest.mark.slow),
        pytest.param({"tuner": "coop", "epochs": 2}, id="coop", marks=pytest.mark.slow),
    ],
)
def test_decisions_ignore_test_labels(run, tmp_path, options):
    index = fakes.create_standard_dataset(tmp_path / "data", "dtd", counts=(24, 4, 12)) / CATALOG["dtd"].index
    before = run("dtd", evidence=ALL_EVIDENCE, **options)
    splits = json.loads(index.read_text())
    for scope_rows in (splits["test"][:36], splits["test"][36:]):
        labels = [scope_rows[other][1:] for other in np.random.default_rng(0).permutation(36)]
        for row, label in zip(scope_rows, labels, strict=True):
            row[1:] = label
    index.write_text(json.dumps(splits))
    after = run("dtd", evidence=ALL_EVIDENCE, workspace="fresh", **options)

    assert after.rows("path, true_label", "predictions") != before.rows("path, true_label", "predictions")
    assert get_decisions(after) == get_decisions(before)
    assert {("pool", "pool"), ("pool", "test-pool")} <= set(before.rows("corrector, evidence", "flips"))


def test_pool_is_even_and_recorded_unless_class_is_rare(run, large_dataset):
    def get_balances(result):
        return set(result.rows("evidence, class_balance", "results", "corrector = 'pool'"))

    paths = sorted(sorted((large_dataset / "train").iterdir())[-1].iterdir())
    for path in paths[12:]:
        path.unlink()
    assert get_balances(run(large_dataset, evidence="pool,test-pool")) == {("pool", "even"), ("test-pool", "unknown")}
    for path in paths[3:12]:
        path.unlink()
    assert get_balances(run(large_dataset, evidence="pool")) == {("pool", "unknown")}


@pytest.mark.slow
def test_decisions_ignore_other_test_images(run, large_dataset):
    before = run(large_dataset)
    for path in large_dataset.glob("test/*/test[1-9]*.png"):
        path.unlink()
    after = run(large_dataset, workspace="fresh")
    remaining_filter = "path LIKE '%test0.png'"
    assert after.rows("corrector, evidence, scope, path, label", "flips") == before.rows(
        "corrector, evidence, scope, path, label", "flips", remaining_filter
    )
    assert get_decisions(after)[2:] == get_decisions(before)[2:]


def shuffle_files(paths, directories):
    """Move `paths` into `directories`, under names that sort in a different order."""
    rng = np.random.default_rng(0)
    for path, index in zip(paths, rng.permutation(len(paths)), strict=True):
        directories[index % len(directories)].mkdir(parents=True, exist_ok=True)
        path.rename(directories[index % len(directories)] / f"moved{index}.png")


@pytest.mark.slow
def test_run_ignores_pool_paths_and_order(run, large_dataset):
    before = run(large_dataset)
    novel = [large_dataset / "train" / name for name in fakes.CLASSES[3:]]
    shuffle_files([path for directory in novel for path in sorted(directory.iterdir())], novel)
    after = run(large_dataset, workspace="fresh")
    assert get_decisions(after, "evidence = 'pool'") == get_decisions(before, "evidence = 'pool'")
    assert get_decisions(after, "evidence = 'novel-val'") != get_decisions(before, "evidence = 'novel-val'")
    assert get_decisions(before, "evidence = 'pool'")[1]


def test_fit_ignores_pool_paths_and_order(fit, large_dataset, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(fakes.CLASSES))
    pool = shutil.copytree(large_dataset / "train", tmp_path / "pool")
    fit("before", classes="classes.txt", pool=pool, pool_size=100)
    shuffle_files(sorted(pool.glob("*/*")), [pool / "fox", pool / "other/deeper"])
    fit("after", classes="classes.txt", pool=pool, pool_size=100, workspace="fresh")
    before, after = (json.loads((tmp_path / name / "model.json").read_text()) for name in ("before", "after"))
    assert (after, after["corrector"]) == (before, "pool")


def test_gain_tables_match_flips(run, large_dataset):
    result = run(large_dataset, seeds=[1, 2])
    flip_counts = result.rows(
        "seed, corrector, evidence, scope, count(*), "
        "count_if(label = true_label), count_if(original_label = true_label)",
        "flips",
        "true GROUP BY ALL",
    )
    assert flip_counts == result.rows("seed, corrector, evidence, scope, flips, fixed, broken", "gains", "flips > 0")

    novel = {tuple(row[:3]): row[3] for row in result.rows("seed, corrector, evidence, novel", "results")}
    for *row, gain, low, high in result.rows(
        "seed, corrector, evidence, gain, gain_low, gain_high", "gains", "scope = 'novel'"
    ):
        assert gain == pytest.approx(novel[tuple(row)] - novel[row[0], "none", "none"])
        assert low <= gain <= high
    assert all(reason for (reason,) in result.rows("reason", "calibrations"))
    assert result.rows("evidence, scope, seed, edges", "calibrations", "edges > 0") == result.rows(
        "evidence, scope, seed, count(*)", "calibration_edges", "true GROUP BY ALL"
    )


def test_only_requested_evidence_is_encoded_and_reported(run, animals):
    result = run(animals, evidence="base")
    assert result.rows("DISTINCT evidence", "results") == [("base",), ("none",)]
    assert result.work["images encoded"] == 18 + 24
