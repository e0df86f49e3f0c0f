"""Thumbnails of a run on images that are embedded in Parquet files."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nerp.report.payload import build_report_payload
from nerp.report.recorded_run import RecordedRun
from nerp.report.thumbnails import create_thumbnail


def write_image_parquet(files, path, **columns):
    pq.write_table(pa.table({"image": [{"bytes": file.read_bytes()} for file in files], **columns}), path)


@pytest.mark.slow
def test_report_shows_embedded_images(run, animals, workspace):
    (animals / "test/ant/0.png").write_text("not an image")
    Path("hub").mkdir()
    for split in ("train", "test"):
        files = sorted((animals / split).glob("*/*"))
        write_image_parquet(files, f"hub/{split}-0.parquet", label=[file.parent.name for file in files])
    result = run("hub", tau=-100, delta=100)
    paths = {
        table: {path for (path,) in result.rows("path", table)}
        for table in ("skipped_images", "predictions", "flips", "pair_maps")
    }
    unreadable, *readable = (f"{Path.cwd()}/hub/test-0.parquet#{row}" for row in range(len(files)))
    assert (paths["skipped_images"], paths["predictions"]) == ({unreadable}, set(readable))
    assert set() < paths["flips"] <= set(readable) >= paths["pair_maps"] > set()

    shutil.rmtree(workspace.cache)
    urls = build_report_payload(RecordedRun(workspace))["thumbnails"]
    assert set() < set(urls) <= {create_thumbnail(str(file)) for file in files[1:]}
