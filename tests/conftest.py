import json
import logging
import os
import secrets
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from PIL import Image

from nerp.backbones.loading import hub
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.cli import NO_ANALYTICS
from nerp.config.options import EncoderOptions
from nerp.flows.execution.launch import run_flow
from nerp.flows.execution.server import start_server, wait_for_server
from nerp.pipeline.context import RunContext
from nerp.store.workspace import Workspace
from nerp.utils.processes import LOOPBACK, find_free_port
from support import fakes, llm
from support.system import PROJECT, query_rows

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")

REQUIRE_ALL = bool(os.environ.get("REQUIRE_ALL_TESTS"))


def pytest_configure(config):
    """The developer's own settings must not reach the tests."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell has children ignore it
    for name in [name for name in os.environ if name.startswith(("NERP_", "PREFECT_"))]:
        del os.environ[name]
    os.environ.update(NO_ANALYTICS, PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL", NERP_DEVICE="cpu")
    home = TemporaryDirectory(prefix="nerp-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    os.environ.update(PREFECT_HOME=home.name, NERP_VLLM_ENV=f"{home.name}/no-vllm")
    logging.getLogger("nerp").setLevel(logging.INFO)  # as the command does
    hub.configure_client()  # for tests that download through open_clip or transformers


@pytest.fixture(scope="session")
def require():
    """Skip a test that lacks something optional; in CI nothing is optional."""

    def check(present, reason):
        if not present:
            (pytest.fail if REQUIRE_ALL else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def shared_directory(require):
    folder = PROJECT.parent / "shared"
    require(folder.is_dir(), "needs the real images and reference outputs in ../shared")
    return folder


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return fakes.save_random_clip(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def fp32_context(tmp_path_factory):
    return RunContext(EncoderOptions(workspace=tmp_path_factory.mktemp("exact"), precision="fp32"))


@pytest.fixture(scope="session")
def real_backbone(fp32_context):
    defaults = EncoderOptions()
    return resolve_backbone(fp32_context.workspace, defaults.backbone, defaults.pretrained)


@pytest.fixture(scope="module")
def prefect_api(tmp_path_factory):
    """Start a Prefect server with a password, make the module's flows and commands report to it, and yield its URL."""
    from prefect.events.worker import EventsWorker
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    home = tmp_path_factory.mktemp("prefect")
    port = find_free_port()
    api_url = f"http://{LOOPBACK}:{port}/api"
    auth_string = f"nerp:{secrets.token_urlsafe()}"
    with (
        start_server(port, home, home / "server.log", PREFECT_SERVER_API_AUTH_STRING=auth_string) as server,
        temporary_settings({PREFECT_API_URL: api_url, PREFECT_API_AUTH_STRING: auth_string}),
        pytest.MonkeyPatch.context() as patch,
    ):
        wait_for_server(server, api_url)
        patch.setenv("PREFECT_API_URL", api_url)
        patch.setenv("PREFECT_API_AUTH_STRING", auth_string)
        yield api_url
        EventsWorker.drain_all(timeout=5)  # otherwise it retries against the stopped server at exit


@pytest.fixture(scope="module")
def browser(require):
    from playwright.sync_api import sync_playwright  # GPU machines run the other tests without it

    program = shutil.which("chromium")
    require(program, "needs chromium on the PATH")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[f"--disable-{part}" for part in quiet])


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "nerp-work")


@pytest.fixture
def animals(tmp_path):
    return fakes.create_directory_dataset(tmp_path / "animals")


@pytest.fixture
def on_decode(monkeypatch):
    """Call a function with the path of each image that is decoded from now on, by whichever part of nerp."""

    def watch(function, open_image=Image.open):
        monkeypatch.setattr(Image, "open", lambda file: (function(file.name), open_image(file))[1])

    return watch


@pytest.fixture
def mock_llm_server():
    with llm.MockLlmServer() as server:
        yield server


@dataclass
class Run:
    report: object
    workspace: object

    def rows(self, columns, table, where="true"):
        """This run's rows, sorted."""
        sql = f"SELECT {columns} FROM {table} WHERE run_id = ? AND {where} ORDER BY ALL"
        return query_rows(self.workspace, sql, self.report.run_id)

    @property
    def work(self):
        return json.loads(self.rows("work", "runs")[0][0])

    @property
    def model_work(self):
        """The work that a user would notice: all but the stages on arrays."""
        return {kind: count for kind, count in self.work.items() if kind != "array stages"}

    @property
    def predictions(self):
        return self.rows("seed, scope, path, original_label, label", "predictions")


@pytest.fixture
def run(tiny_clip):
    """Return a function that runs the evaluation flow, by default on the tiny CLIP with one seed and four shots."""
    from nerp.flows.evaluate import evaluate_datasets

    def run_evaluation(*datasets, **overrides):
        options = {"backbone": tiny_clip, "seeds": [1], "shots": 4, "precision": "fp32"} | overrides
        report = run_flow(evaluate_datasets, datasets=[str(dataset) for dataset in datasets], **options)
        return Run(report, report.database.parent)

    return run_evaluation


@pytest.fixture
def fit(tiny_clip):
    """Return a function that runs the fit flow, with the same defaults as `run`."""
    from nerp.flows.fit import fit_classifier

    def run_fit(out="model", **overrides):
        options = {"backbone": tiny_clip, "shots": 4, "precision": "fp32"} | overrides
        return run_flow(fit_classifier, out=Path(out), **options)

    return run_fit


@pytest.fixture
def refresh(tiny_clip):
    """Return a function that runs the refresh flow. It first saves any `classes` as the class file of the graph `g`."""
    from nerp.flows.graphs import update_graphs

    def run_refresh(classes=None, **overrides):
        overrides |= {name: Path(overrides[name]) for name in ("classes_file", "pairs") if overrides.get(name)}
        if classes is None:
            return run_flow(update_graphs, **overrides)
        options = {"name": "g", "backbone": tiny_clip} | overrides
        classes_file = Path(f"{options['name']}.json")
        classes_file.write_text(json.dumps(list(classes)))
        return run_flow(update_graphs, classes_file=classes_file, **options)[0]

    return run_refresh
