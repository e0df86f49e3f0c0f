"""Execute the commands of the manual's labelling loop with the real CLIP, on a subset of its images."""

import csv
import os
import re
import subprocess
from pathlib import Path

from nerp.config.options import CLIP_BACKBONE
from nerp.data import demo
from support.docs import read_code_blocks
from support.system import NERP, query_rows

LABEL_COUNT = 40


def run_shell(commands):
    environment = os.environ | {
        "PATH": f"{Path(NERP).parent}:{os.environ['PATH']}",
        "NERP_BACKBONE": CLIP_BACKBONE,
        "NERP_PRECISION": "fp32",  # so that every machine selects the same images
    }
    process = subprocess.run(["bash", "-ec", commands], env=environment, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_csv(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def enter_labels(browser, page_path, labels):
    page = browser.new_page(offline=True)
    page.goto(page_path.absolute().as_uri())
    for label in labels:
        page.keyboard.press("/")
        page.keyboard.type(label)
        page.keyboard.press("Enter")
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(download.value.suggested_filename)


def test_labelling_improves_accuracy_and_ranks_label_errors(browser):
    for path in demo.unpack_sample_dataset(Path("nerp-work/cache")).glob("*/*/*.png"):
        if int(path.stem) >= 10:
            path.unlink()
    first_fit, first_review, second_fit, second_review = read_code_blocks(
        "guides/train-a-classifier.md", "sh", "The labelling loop"
    )
    assert "Accuracy is unknown" in run_shell(first_fit)
    assert query_rows("nerp-work", "SELECT work::JSON ->> 'images encoded' FROM runs") == [("100",), ("100",)]
    run_shell(f"{first_review.strip()} --count {LABEL_COUNT}")

    images = [Path(row["path"]) for row in read_csv("round1.csv")]
    mislabelled = next(image for image in images if image.parent.name == "bag")
    labels = ["trouser" if image == mislabelled else image.parent.name for image in images]
    enter_labels(browser, Path("round1.html"), labels)

    assert "by cross-validation on" in run_shell(second_fit)
    (before,), (after,) = query_rows("nerp-work", "SELECT accuracy FROM evaluations ORDER BY model")
    assert after > before
    second_round = query_rows("nerp-work", "SELECT work FROM runs ORDER BY started_at")[2:]
    assert ["models loaded" in work for (work,) in second_round] == [False, False]
    assert len(list(Path("nerp-work/reports").glob("*.html"))) == 1

    run_shell(f"{second_review.strip()} --count {LABEL_COUNT}")  # so that the count does not cap the label errors
    rows = read_csv("round2.csv")
    errors = [row for row in rows if row["label"]]
    assert (str(mislabelled), "trouser", "bag") in [(row["path"], row["label"], row["suggestion"]) for row in errors]
    assert all(row["suggestion"] != row["label"] for row in errors)
    assert len(errors) <= 0.6 * LABEL_COUNT  # these are low-confidence images, so about half are listed
    label_percentages = [int(re.search(r"its label (\d+)%", row["reason"])[1]) for row in errors]
    assert label_percentages == sorted(label_percentages)
    to_label = {Path(row["path"]) for row in rows if not row["label"]}
    assert to_label
    assert to_label.isdisjoint(images)
