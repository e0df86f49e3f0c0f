from functools import partial

import pytest

from nerp.report.page import render_page
from nerp.report.recorded_run import RecordedRun
from support.synthetic_runs import record_sample_runs


@pytest.fixture(scope="session")
def load_run(tmp_path_factory):
    """Return a function that loads one of the sample runs by its id."""
    return partial(RecordedRun, record_sample_runs(tmp_path_factory.mktemp("runs")))


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens a run's page. Any request, console message, error or dialog fails the test."""
    path, errors = tmp_path / "report.html", []
    page = browser.new_page(offline=True)
    page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))

    def open_page(run, width=1280):
        page.set_viewport_size({"width": width, "height": 900})
        path.write_text(render_page(run), encoding="utf-8")
        page.goto(path.as_uri(), timeout=120_000)
        return page

    yield open_page
    page.close()
    assert errors == []
