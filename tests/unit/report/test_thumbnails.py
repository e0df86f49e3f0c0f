from base64 import b64decode
from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from nerp.report import thumbnails
from nerp.report.thumbnails import create_thumbnail, create_thumbnails
from support import fakes


def write_image_parquet(files, path, **columns):
    pq.write_table(pa.table({"image": [{"bytes": file.read_bytes()} for file in files], **columns}), path)


def test_thumbnail_has_requested_size():
    url = create_thumbnail(str(fakes.draw_image(Path("a.png"))), size=20)
    assert Image.open(BytesIO(b64decode(url.partition(",")[2]))).size == (20, 20)


def test_embedded_image_resolves_by_file_and_row(workspace):
    files = [fakes.draw_image(Path(f"{label}.png"), label) for label in range(2)]
    write_image_parquet(files, "a#b.parquet")
    paths = ["a#b.parquet#1", "0.png", "a#b.parquet#0", "a#b.parquet#2", "missing.parquet#0"]
    first, second = (create_thumbnail(str(file)) for file in files)
    assert first != second
    assert create_thumbnails(paths, workspace.cache) == [second, first, first, None, None]


def test_thumbnail_limit_covers_every_gallery(load_run, monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_THUMBNAILS", 70)
    examples = load_run("plain").get_rows("examples")
    payload = thumbnails.attach_thumbnails(examples, Path("cache"))

    def get_gallery_keys(rows):
        return {tuple(row[key] for key in ("dataset", "scope", "corrector", "evidence", "fixed")) for row in rows}

    assert len(payload["thumbnails"]) == 70
    assert get_gallery_keys(payload["examples"]) == get_gallery_keys(examples)
    for row in payload["examples"]:
        assert (payload["thumbnails"][row["thumbnail_index"]] is None) == (row["dataset"] == "missing")
