"""Create the thumbnails that a page embeds as `data:` URLs."""

import re
from base64 import b64encode
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any

from PIL import Image

from nerp.data.readers import parquet_images
from nerp.errors import NerpError
from nerp.images.decode import Preprocess, decode_image
from nerp.utils.unreadable import Unreadable

MAX_THUMBNAILS = 800
DEFAULT_SIZE = 96
EMBEDDED_PATH_PATTERN = re.compile(r"(.*\.parquet)#([0-9]+)", re.DOTALL | re.IGNORECASE)  # see `get_display_path`


def attach_thumbnails(examples: Sequence[dict[str, Any]], cache_directory: Path) -> dict[str, list[Any]]:
    """Return up to `MAX_THUMBNAILS` thumbnails, and the `examples` that have one, each with its index."""
    # Galleries are filled round-robin by rank, and those of the base scope at a quarter of the rate.
    by_priority = sorted(examples, key=lambda row: (row["rank"] - 1) * (4 if row["scope"] == "base" else 1))
    paths = list(dict.fromkeys(row["path"] for row in by_priority))[:MAX_THUMBNAILS]
    index_by_path = {path: index for index, path in enumerate(paths)}
    displayed = [
        row | {"thumbnail_index": index_by_path[row["path"]], "path": "/".join(PurePath(row["path"]).parts[-2:])}
        for row in examples
        if row["path"] in index_by_path
    ]
    return {"examples": displayed, "thumbnails": create_thumbnails(paths, cache_directory)}


def create_thumbnails(paths: Sequence[str], cache_directory: Path) -> list[str | None]:
    """Create a thumbnail for each of `paths`. An image at `FILE.parquet#ROW` is unpacked into `cache_directory`."""

    @cache
    def unpack_parquet(source: Path) -> dict[int, str]:
        try:
            column = parquet_images.find_image_column(parquet_images.read_schema(source), source)
            return dict(enumerate(parquet_images.unpack_images(source, column, cache_directory))) if column else {}
        except (NerpError, OSError):  # the file was removed or changed after the run
            return {}

    def resolve_path(path: str) -> str:
        match = EMBEDDED_PATH_PATTERN.fullmatch(path)
        return unpack_parquet(Path(match[1])).get(int(match[2]), path) if match else path

    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(create_thumbnail, map(resolve_path, paths)))


def create_thumbnail(path: str, size: int = DEFAULT_SIZE) -> str | None:
    """Return the centre crop of the image at `path`, `size` pixels wide, as a `data:` URL; None if it is unreadable."""
    pixels = decode_image(path, Preprocess(size=(size, size)))
    if isinstance(pixels, Unreadable):
        return None
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, "WEBP", quality=65)
    return f"data:image/webp;base64,{b64encode(buffer.getvalue()).decode()}"
