"""The review page in headless Chromium. Any request, console message, error or dialog fails a test."""

from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from nerp.classifier.review.item import ReviewItem
from nerp.classifier.review.page import render_page
from nerp.utils.formatting import format_csv
from support.synthetic_runs import UNSAFE_NAMES

CLASSES = ["ant", "bee", "cat", "dog", "Café au lait"]


@pytest.fixture
def open_review(browser, tmp_path):
    """Return a function that opens a review in a new tab of one browser profile, always from the same file."""
    path, errors = tmp_path / "review.html", []
    context = browser.new_context(offline=True, viewport={"width": 800, "height": 700})
    context.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
    context.on("console", lambda message: errors.append(message.text))
    context.on("weberror", lambda error: errors.append(error.error.stack))
    context.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))

    def open_page(items, classes=CLASSES):
        path.write_text(render_page(items, classes, "reviewed.csv"), encoding="utf-8")
        page = context.new_page()
        page.goto(path.as_uri(), timeout=120_000)
        return page

    yield open_page
    context.close()
    assert errors == []


@pytest.fixture
def items():
    """Return two labelled images, followed by four pool images."""
    Image.new("RGB", (300, 200), "teal").save("image.png")
    return [
        ReviewItem(f"/data/{index}.png", "image.png", label, "ant", 0.62, f"Reason {index}.", ("bee", "cat"))
        for index, label in enumerate(["dog", "bee", None, None, None, None])
    ]


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def download_manifest(page):
    """Save the manifest from `page`, and return its rows without the header."""
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.suggested_filename == "reviewed.csv"
    header, *rows = Path(download.value.path()).read_text(encoding="utf-8-sig").splitlines()
    assert header == "path,label"
    return rows


def get_focused_path(page):
    return page.evaluate("document.activeElement.closest('article')?.ariaLabel")


def test_sections_show_thumbnails_and_reasons(open_review, items):
    page = open_review([replace(items[2], file="missing.png"), *items[:2], items[3]])
    assert page.locator("#labelled .path").all_inner_texts() == ["/data/0.png", "/data/1.png"]
    assert page.locator("#pool .reason").all_inner_texts() == ["Reason 2.", "Reason 3."]
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [160] * 3
    expect(page.locator("#pool article").first).to_contain_text("cannot be read")
    expect(page.locator("#pool article").first).to_contain_text("antsuggested, 62%")
    expect(page.locator("#save")).to_be_disabled()
    press_keys(page, "Enter")
    assert download_manifest(page) == ["/data/0.png,ant"]


def test_keyboard_saves_only_decided_images(open_review, items):
    page = open_review(items)
    press_keys(page, "k", "1", "ArrowRight", "k", "n", "/")
    page.keyboard.type("LAIT cafe ")
    press_keys(page, "Enter", "Enter")
    expect(page.locator("#progress")).to_have_text("5 of 6 decided")
    with page.expect_download():
        press_keys(page, "s")
    assert download_manifest(page) == [
        *("/data/0.png,dog", "/data/1.png,cat"),
        *("/data/3.png,", "/data/4.png,Café au lait", "/data/5.png,ant"),
    ]


def test_mouse_selects_changes_and_clears(open_review, items):
    page = open_review(items)
    first, second, third, *_ = page.locator("article").all()
    first.get_by_role("button", name="suggested").click()
    first.get_by_role("button", name="current label").click()
    second.get_by_role("button", name="None of these").click()
    second.get_by_role("button", name="Clear").click()
    third.get_by_role("combobox").click()
    page.get_by_role("option", name="dog").click()
    expect(page.get_by_role("listbox")).to_be_hidden()
    expect(third.locator(".decision bdi")).to_have_text("dog")
    assert first.locator("[aria-pressed=true] bdi").all_inner_texts() == ["dog"]
    assert download_manifest(page) == ["/data/0.png,dog", "/data/2.png,dog"]


def test_undo_restores_decision_and_focus(open_review, items):
    page = open_review(items)
    press_keys(page, "Enter", "Enter", "ArrowLeft", "ArrowLeft", "Delete", "n", "u", "u", "u")
    assert get_focused_path(page) == "/data/1.png"
    assert download_manifest(page) == ["/data/0.png,ant"]
    press_keys(page, "u", "u")
    expect(page.locator("#progress")).to_have_text("0 of 6 decided")


def test_unintended_keys_accept_no_suggestion(open_review, items):
    page = open_review(items)
    for _ in range(4):
        page.keyboard.down("Enter")  # auto-repeat
    page.keyboard.up("Enter")
    press_keys(page, "Control+k", "/", "Enter", "n", "1", "Enter", "Escape")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    press_keys(page, "Enter")
    expect(page.locator("article").nth(1)).to_be_in_viewport()
    assert download_manifest(page) == ["/data/0.png,ant"]


def test_tab_reaches_every_control(open_review, items):
    page = open_review(items[:3])
    press_keys(page, "Tab", "Tab", "Enter")
    assert download_manifest(page) == ["/data/0.png,dog"]
    for control in page.locator("article, main button:visible, main input").all():
        press_keys(page, "Tab")
        expect(control).to_be_focused()
        expect(control).to_have_css("outline-style", "solid")
    press_keys(page, "Tab")
    assert get_focused_path(page) is None


def test_search_ranks_exact_match_first(open_review, items):
    page = open_review(items, [*(f"Crane {index}" for index in range(1000)), "crane", "Crane", *CLASSES])
    press_keys(page, "/")
    page.keyboard.type("Crane")
    expect(page.get_by_role("listbox")).to_contain_text("952 more")
    press_keys(page, "Enter", "/")
    page.keyboard.type("99")
    press_keys(page, "ArrowDown", "ArrowDown", "ArrowUp", "Enter")
    assert download_manifest(page) == ["/data/0.png,Crane", "/data/1.png,Crane 199"]


def test_decisions_persist_per_review(open_review, items):
    page = open_review(items)
    press_keys(page, "Enter", "n")
    page.reload()
    assert get_focused_path(page) == "/data/2.png"
    press_keys(open_review(items), "2")
    expect(page.locator("#progress")).to_have_text("3 of 6 decided")
    assert download_manifest(page) == ["/data/0.png,ant", "/data/1.png,", "/data/2.png,cat"]
    for other in (open_review(items[::-1]), open_review(items, CLASSES[::-1])):
        expect(other.locator("#progress")).to_have_text("0 of 6 decided")


def test_save_works_without_local_storage(open_review, items):
    page = open_review(items)
    page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw new Error('denied') }})")
    page.reload()
    press_keys(page, "Enter")
    expect(page.locator("#no-storage")).to_be_visible()
    assert download_manifest(page) == ["/data/0.png,ant"]


def test_user_text_is_escaped_and_not_clipped(open_review, items):
    names = [*UNSAFE_NAMES, 'a, "b"', " -1", "@x", "W" * 150, "قطة سيامية ذات عيون زرقاء " * 5 + "(2)"]
    page = open_review([ReviewItem(name, "image.png", name, name, 1, name, ()) for name in names], names)
    press_keys(page, *["Enter"] * len(names))
    for selector in (".path", ".reason", "[data-key=Enter] bdi", ".decision bdi"):
        assert page.locator(selector).all_text_contents() == names
    press_keys(page, "/")
    assert page.get_by_role("option").all_text_contents() == names
    find_overflowing = (
        "(boxes) => boxes.filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.tagName)"
    )
    assert page.eval_on_selector_all("html, main *", find_overflowing) == []
    assert download_manifest(page) == list(format_csv(["path", "label"], zip(names, names, strict=True)))[1:]


def test_empty_review_shows_message(open_review):
    page = open_review([])
    press_keys(page, "Enter", "/")
    expect(page.locator("main")).to_have_text("There is nothing to review.")
