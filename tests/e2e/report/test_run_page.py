"""The report of a run, in headless Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from nerp.report.recorded_run import RecordedRun, format_table
from support import fakes
from support.synthetic_runs import CLASS_NAMES, UNSAFE_NAMES, record_large_run

CHARTS = ["accuracy", "pairs", "prior-correlation", "surface", "graph", "recall"]


def get_visible_charts(page):
    return [name for name in CHARTS if page.locator(f"#{name} .main-svg").first.is_visible()]


def check_every_option(page, control):
    for index in range(page.locator(f"#select-{control} option").count()):
        page.select_option(f"#select-{control}", index=index)
        text = page.inner_text("main")
        assert not [word for word in ("NaN", "undefined", "null", "Infinity", "[object") if word in text]


def test_sections_follow_selection(open_report, load_run):
    run = load_run("plain")
    page = open_report(run)
    assert get_visible_charts(page) == CHARTS
    assert page.input_value("#select-method") == "nerp · pool evidence"
    for result, text in zip(
        run.get_rows("results"), page.locator("#accuracy tbody tr").all_inner_texts(), strict=False
    ):
        assert f"{result['novel']:.2f}" in text
    expect(page.locator("#pairs .chart")).to_contain_text("River → Sea or Lake")
    assert page.evaluate("[...new Set([...document.images].map((image) => image.naturalWidth))]") == [96]
    assert page.locator("#surface .point").count() == 1

    page.select_option("#select-method", "nerp · base evidence")
    expect(page.locator("#calibration .selected")).to_contain_text("Declined. No setting clearly gains.")
    expect(page.locator("#flips")).to_contain_text("changed no label")
    assert page.locator("#surface .point").count() == 0

    page.select_option("#select-method", "pool · pool evidence")
    page.click("#overview td:text-is('missing')")
    expect(page.locator("#accuracy h2")).to_have_text("missing · coop")
    assert page.locator("#flips .unreadable").count() == page.locator("#flips figure").count() > 0
    check_every_option(page, "scope")
    check_every_option(page, "method")


def test_downloads_match_exports(open_report, load_run):
    run = load_run("unsafe")
    page = open_report(run)
    for output_format, suffix in (("markdown", ".md"), ("latex", ".tex"), ("csv", ".csv")):
        with page.expect_download() as download:
            page.click(f"[data-table=classes][data-format={output_format}]")
        assert download.value.suggested_filename == f"unsafe-classes{suffix}"
        assert Path(download.value.path()).read_text("utf-8-sig") == format_table(
            run.get_table("classes"), output_format
        )


def test_class_names_are_escaped(open_report, load_run):
    page = open_report(load_run("unsafe"))
    page.select_option("#select-scope", "all competing")
    assert get_visible_charts(page) == CHARTS
    assert sorted(page.locator("#recall td:first-child").all_inner_texts()) == sorted(UNSAFE_NAMES)
    assert sorted(page.locator("#skipped td:last-child").all_inner_texts()) == sorted(UNSAFE_NAMES)
    expect(page.locator("#notices")).to_contain_text(UNSAFE_NAMES[3])
    on_chart = page.locator("#graph .annotation-text").all_text_contents()  # which drops the spaces between lines
    assert {text.replace(" ", "") for text in on_chart} == {name.replace(" ", "") for name in UNSAFE_NAMES}
    expect(page.locator("#pairs .chart")).to_contain_text("a'b→ <script>")

    hover = "(pointNumber) => Plotly.Fx.hover(chart, [{curveNumber: 1, pointNumber}])"
    page.evaluate("void (window.chart = document.querySelector('#recall .chart'))")
    for index, name in enumerate(UNSAFE_NAMES):
        page.evaluate(hover, index)
        expect(page.locator("#recall .hovertext")).to_contain_text(name)
    assert page.locator("main a, main img").count() == 0
    assert page.evaluate("[window.attacked, document.scripts.length]") == [None, 3]


@pytest.mark.parametrize(
    ("run_id", "hidden_charts", "phrases"),
    [
        ("old", ["surface"], ["This run recorded no intervals"]),
        ("transfer", [], ["cross-dataset from imagenet", "Seed 4 is an outlier", "no-graph"]),
        ("declined", ["pairs"], ["Calibration declined"]),
    ],
)
def test_page_handles_missing_tables(open_report, load_run, run_id, hidden_charts, phrases):
    page = open_report(load_run(run_id))
    assert get_visible_charts(page) == [name for name in CHARTS if name not in hidden_charts]
    for phrase in phrases:
        expect(page.locator("body")).to_contain_text(phrase)
    check_every_option(page, "scope")


def test_page_scales_to_thousand_classes(open_report, workspace, tmp_path):
    record_large_run(workspace, per_class=5)
    page = open_report(RecordedRun(workspace))
    assert (tmp_path / "report.html").stat().st_size < 13e6
    assert get_visible_charts(page) == CHARTS
    assert page.locator("#overview tbody tr").count() == 12
    assert page.locator("#recall tbody tr").count() == 200
    page.fill("#recall input", "name 777")
    expect(page.locator("#recall td:first-child")).to_have_text(["class name 777"])
    page.fill("#graph input", "class name 777")
    labels = page.locator("#graph .annotation-text").all_text_contents()
    assert labels[0] == "class name 777"
    assert "class name 778" in labels
    assert len(labels) <= 36
    page.locator("#graph .trace").last.locator(".point").nth(1).click(force=True)
    expect(page.locator("#graph input")).to_have_value(labels[1])


def test_page_renders_evaluation_flow(open_report, run, tmp_path, workspace):
    names = [*UNSAFE_NAMES[:3], *CLASS_NAMES[:3]]
    directory = fakes.create_directory_dataset(tmp_path / "mine", names)
    (directory / "test/ant/empty.png").touch()
    run(directory, tuner="coop", epochs=1, tau=-100, delta=100)
    page = open_report(RecordedRun(workspace))
    page.select_option("#select-scope", "all competing")
    assert sorted(page.locator("#recall td:first-child").all_inner_texts()) == sorted(names)
    assert page.locator("#flips img").count() > 0
    expect(page.locator("#skipped")).to_contain_text("empty.png")
    expect(page.locator("#calibration .selected")).to_contain_text("The prior gate blocks no edge.")
    assert [page.locator(f"#{name} .scatterlayer .point").count() for name in ("logits", "span")] == [12, 6]
    assert page.locator("#map .scatterlayer .point").count() >= 3 * 8
    check_every_option(page, "method")
