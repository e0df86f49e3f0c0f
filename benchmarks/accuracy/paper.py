"""Measure the gain of `--calibration paper` on EuroSAT for each tuner."""

from statistics import mean

from benchmarks.accuracy.data import format_gain, print_table
from benchmarks.accuracy.mma import LIMIT
from nerp.flows.evaluate import evaluate_datasets
from nerp.flows.execution.launch import run_flow
from nerp.store import database
from nerp.store.workspace import Workspace

SEEDS = dict.fromkeys(("zeroshot", "coop", "cocoop", "tcp", "mma"), "1,2,3") | {"maple": "1", "mmrl": "1"}
GAINS_SQL = """
SELECT novel - gain AS before, gain FROM results JOIN gains USING (run_id, seed, corrector)
WHERE run_id = ? AND corrector = 'nerp' AND scope = 'novel' ORDER BY seed
"""


def main(data):
    workspace = Workspace(data.workspace)
    rows = [_measure_row(data, workspace, tuner, seeds) for tuner, seeds in SEEDS.items()]
    print_table("The paper's calibration: novel accuracy", ("model", "uncorrected", "change", "by seed"), rows)


def _measure_row(data, workspace, tuner, seeds):
    settings = {"calibration": "paper", "limit": LIMIT, "evidence": "base", "graph_source": "embedding"}
    paths = {"data_root": data.shared / "data", "workspace": workspace.root}
    report = run_flow(evaluate_datasets, datasets="eurosat", tuner=tuner, seeds=seeds, **settings, **paths)
    before, gains = database.run_query(workspace, GAINS_SQL, [report.run_id]).to_pydict().values()
    return tuner, f"{mean(before):.1f}", format_gain(mean(gains)), ", ".join(map(format_gain, gains))
