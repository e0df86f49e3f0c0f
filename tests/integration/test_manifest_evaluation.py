from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.datasets import list_manifest_rows, write_manifest


@pytest.mark.slow
def test_embedded_images_score_same_as_files(run, animals):
    Path("hub").mkdir()
    for split in ("train", "test"):
        files = sorted((animals / split).glob("*/*"))
        columns = {"image": [{"bytes": file.read_bytes()} for file in files], "label": [f.parent.name for f in files]}
        pq.write_table(pa.table(columns), f"hub/{split}-0.parquet")
    scores = [run(source).rows("base, novel, accuracy", "results", "corrector = 'none'") for source in (animals, "hub")]
    assert scores[0] == scores[1] != []


@pytest.mark.slow
def test_missing_file_and_dangling_link_are_skipped(run, animals):
    (animals / "test/ant/dangling.png").symlink_to("nothing")
    manifest = write_manifest(
        animals / "m.csv", "path,label,split", [*list_manifest_rows(animals), ("missing.png", "bee", "test")]
    )
    skipped = run(manifest).rows("DISTINCT path", "skipped_images")
    assert skipped == [(str(animals / "missing.png"),), (str(animals / "test/ant/dangling.png"),)]
