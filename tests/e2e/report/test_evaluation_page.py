from pathlib import Path

from playwright.sync_api import expect

from nerp.report.recorded_run import RecordedRun, format_table
from support import fakes
from support.synthetic_runs import UNSAFE_NAMES, record_evaluation


def test_evaluation_page_shows_metrics_and_misclassified_images(open_report, workspace):
    labels, unsafe_name = ("ant", "<script>", UNSAFE_NAMES[3]), UNSAFE_NAMES[3]
    fakes.create_class_directories(Path("data"), [*labels[:2], "<b>yak"], 4)
    record_evaluation(workspace, "data", labels, lambda path: "ant", model="first")
    record_evaluation(
        workspace,
        "data",
        labels,
        lambda path: unsafe_name if path.stem == "data0" else path.parent.name.replace("<b>yak", "ant"),
        model=unsafe_name,
    )
    run = RecordedRun(workspace)
    page = open_report(run, 800)

    expect(page.locator("#metrics dd").first).to_have_text("75.0%95% interval 40.9 to 92.9")
    expect(page.locator("#notices")).to_contain_text("does not have their class: 4, of '<b>yak'")
    expect(page.locator("#comparable td:nth-child(2)")).to_have_text([unsafe_name, "first"])
    expect(page.locator("#classes td:first-child")).to_have_text(["<script>", "ant", unsafe_name])
    expect(page.locator("#mistakes figcaption span")).to_have_text(
        ["<script>", f"→ {unsafe_name}", "ant", f"→ {unsafe_name}"]
    )
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [96, 96]
    assert page.evaluate("[window.attacked, document.documentElement.scrollWidth]") == [None, 800]
    with page.expect_download() as download:
        page.click("[data-table=mistakes][data-format=csv]")
    assert Path(download.value.path()).read_text("utf-8-sig") == format_table(run.get_table("mistakes"), "csv")
