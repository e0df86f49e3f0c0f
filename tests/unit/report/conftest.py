from functools import partial

import pytest

from nerp.report.recorded_run import RecordedRun
from support.synthetic_runs import record_sample_runs


@pytest.fixture(scope="session")
def load_run(tmp_path_factory):
    """Return a function that loads one of the sample runs by its id."""
    return partial(RecordedRun, record_sample_runs(tmp_path_factory.mktemp("runs")))
