"""Test whether MMA's published accuracy comes from the first steps that its original fp16 training skips."""

from statistics import mean, stdev
from unittest import mock

from benchmarks.accuracy.data import print_table
from nerp.flows.evaluate import evaluate_datasets
from nerp.flows.execution.launch import run_flow
from nerp.models.tuners.training import Trainer
from nerp.store import database
from nerp.store.workspace import Workspace

# Of 25. The original's GradScaler skips a step, and halves its scale, until the rescaled gradient fits in fp16.
SKIPPED_STEPS = 9
LIMIT = 50
ACCURACY_BY_SEED_SQL = "SELECT base, novel FROM results WHERE run_id = ? AND corrector = 'none' ORDER BY seed"


class StepSkippingTrainer(Trainer):
    def run_steps(self, load_batches, prompts):
        self.step_count = self.epoch * self.steps_per_epoch
        return super().run_steps(load_batches, prompts)

    def _update_parameters(self, loss):
        self.step_count += 1
        if self.step_count > SKIPPED_STEPS:
            super()._update_parameters(loss)


def main(data):
    workspace = Workspace(data.workspace)
    rows = [_measure_row(data, workspace, "all 25 steps")]
    with mock.patch.multiple(
        "nerp.pipeline.tuner_cache", Trainer=StepSkippingTrainer, VERSION=f"skips {SKIPPED_STEPS}"
    ):
        rows.append(_measure_row(data, workspace, f"the first {SKIPPED_STEPS} skipped"))
    print_table("MMA on EuroSAT", ("training", "base", "novel", "novel, by seed"), rows)


def _measure_row(data, workspace, row_label):
    settings = {"tuner": "mma", "limit": LIMIT, "evidence": "base", "graph_source": "embedding"}
    report = run_flow(
        evaluate_datasets, datasets="eurosat", data_root=data.shared / "data", workspace=workspace.root, **settings
    )
    base, novel = database.run_query(workspace, ACCURACY_BY_SEED_SQL, [report.run_id]).to_pydict().values()
    means = (f"{mean(values):.1f} ± {stdev(values):.1f}" for values in (base, novel))
    return row_label, *means, ", ".join(f"{value:.1f}" for value in novel)
