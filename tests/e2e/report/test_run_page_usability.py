"""Keyboard navigation, search and narrow viewports on the report of a run."""

import pytest
from playwright.sync_api import expect

from nerp.report.recorded_run import RecordedRun
from support.synthetic_runs import SyntheticRun

LONG_NAMES = [f"{2000 + n} Mercedes-Benz Sprinter Van, long wheelbase"[: 20 + 7 * n % 30].strip() for n in range(24)]


def test_tab_reaches_every_control(open_report, load_run):
    page = open_report(load_run("plain"))
    page.evaluate("window.seen = new Set(); addEventListener('focusin', (event) => seen.add(event.target))")
    for _ in range(200):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.matches('[data-table=classes][data-format=csv]')"):
            break
    controls = "document.querySelectorAll('.selectable, button[data-table], select, input, nav a')"
    assert page.evaluate(f"[...{controls}].filter((element) => element.offsetParent && !seen.has(element)).length") == 0


def test_selected_row_keeps_focus(open_report, load_run):
    page = open_report(load_run("plain"))
    for section, key in (("overview", "Enter"), ("accuracy", "Space"), ("calibration", "Enter")):
        rows = page.locator(f"#{section} .selectable")
        rows.first.focus()
        page.keyboard.press("Tab")
        page.keyboard.press(key)
        expect(rows.nth(1)).to_have_attribute("aria-current", "true")
        expect(rows.nth(1)).to_be_focused()


def test_search_normalizes_query_and_explains_no_match(open_report, load_run):
    page = open_report(load_run("plain"))
    for section in ("graph", "recall"):
        page.fill(f"#{section} input", " sea_or  LAKE ")
        expect(page.locator(f"#{section} .error-message")).to_have_text("")
    expect(page.locator("#recall td:first-child")).to_have_text(["Sea or Lake"])
    expect(page.locator("#graph .annotation-text").first).to_have_text("Sea or Lake")

    for query, message in (("yak", "No class of animals matches “yak”."), ("Bee", "“bee” is not a novel class.")):
        for section in ("graph", "recall"):
            page.fill(f"#{section} input", query)
            expect(page.locator(f"#{section} .error-message")).to_contain_text(message)
        expect(page.locator("#graph .chart")).to_be_hidden()

    page.select_option("#select-scope", "all competing")
    expect(page.locator("#recall td:first-child")).to_have_text(["bee"])
    expect(page.locator("#graph .annotation-text").first).to_have_text("bee")


@pytest.mark.parametrize("width", [800, 1280])
def test_content_is_not_clipped(open_report, workspace, width):
    SyntheticRun(workspace, "long").add_dataset("cars", LONG_NAMES).add_dataset("more cars", LONG_NAMES).write_records()
    page = open_report(RecordedRun(workspace), width)
    boxes = "html, #overview .scroll, #accuracy .scroll, #calibration .scroll, #graph .scroll, figcaption > *"
    find_overflowing = """(boxes) => boxes.filter((box) => box.scrollWidth > box.clientWidth
        || (box.tagName !== 'HTML' && box.scrollHeight > box.clientHeight + 1)).map((box) => box.outerHTML)"""
    count_clipped = """(labels) => labels.filter((label) => {
        const [box, chart] = [label, label.closest('.chart')].map((element) => element.getBoundingClientRect());
        return box.left < chart.left || box.right > chart.right || box.top < chart.top || box.bottom > chart.bottom;
    }).length"""
    for scope, names in (("novel", LONG_NAMES[12:]), ("all competing", LONG_NAMES)):
        page.select_option("#select-scope", scope)
        assert page.locator(boxes).evaluate_all(find_overflowing) == []
        labels = page.locator("#graph .annotation-text")
        assert labels.evaluate_all(count_clipped) == 0
        assert {text.replace(" ", "") for text in labels.all_text_contents()} == {n.replace(" ", "") for n in names}


def test_counts_are_labelled(open_report, load_run):
    run = load_run("plain")
    page = open_report(run)
    headers = ["Base120 test images", "Novel120 test images", "HM", "All classes240 test images"]
    expect(page.locator("#accuracy th.number")).to_have_text(headers)

    view = {"dataset": "animals", "scope": "novel", "corrector": "nerp", "evidence": "pool"}
    gain = next(row for row in run.get_rows("gains") if view.items() <= row.items())
    expect(page.locator("#flips h3.positive")).to_have_text(f"Fixed: {round(3 * gain['fixed'])} (12 images shown)")
    expect(page.locator("#flips .description")).to_contain_text("summed over 3 seeds")
    expect(page.locator("#graph .description")).to_contain_text("24 edges among 6 classes")
    for term in ("prior gap", "β", "z-score"):
        expect(page.locator(f".glossary dt:text-is('{term}')")).to_be_visible()

    first_edge = page.locator("#kept-edges tbody tr").first.locator("td")
    expect(page.locator("#calibration .selected td").last).to_have_text("≈ 9")
    expect(first_edge).to_have_text(["Sea or Lake", "River", "1.40", "≈ 5", "≈ 1"])
    page.select_option("#select-method", "nerp · novel-val evidence")
    expect(page.locator("#calibration .selected td").last).to_have_text("9")
    expect(first_edge.last).to_have_text("1")
