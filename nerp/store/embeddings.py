"""The Parquet file that `nerp encode` writes: image paths and their features, with the backbone in its metadata."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nerp.store.parquet import write_parquet_chunks
from nerp.utils.arrays import Floats

BACKBONE_KEY_FIELD = b"nerp.backbone_key"
BACKBONE_LABEL_FIELD = b"nerp.backbone"


def write_embeddings(
    path: Path, chunks: Iterable[tuple[Sequence[str], Floats]], backbone_key: str, backbone_label: str
) -> None:
    """Write one or more `chunks`, each a pair of image paths and their features, to `path`."""
    metadata = {BACKBONE_KEY_FIELD: backbone_key, BACKBONE_LABEL_FIELD: backbone_label}

    def build_table(image_paths: Sequence[str], vectors: Floats) -> pa.Table:
        embedding = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32, copy=False).ravel(), vectors.shape[1])
        return pa.table({"path": image_paths, "embedding": embedding}, metadata=metadata)

    write_parquet_chunks(path, (build_table(image_paths, vectors) for image_paths, vectors in chunks))


def read_backbone_metadata(path: Path) -> tuple[str, str] | None:
    """Return the key and the label of the backbone that produced `path`, or None if it is not an embeddings file."""
    if path.suffix.lower() != ".parquet":
        return None
    try:
        schema = pq.read_schema(path)
    except (pa.ArrowException, OSError):  # the manifest reader reports the error
        return None
    metadata = schema.metadata or {}
    if BACKBONE_KEY_FIELD not in metadata or not {"path", "embedding"} <= set(schema.names):
        return None
    return metadata[BACKBONE_KEY_FIELD].decode(), metadata[BACKBONE_LABEL_FIELD].decode()


def read_embeddings(path: Path) -> Iterator[tuple[str, Floats]]:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        for batch in file.iter_batches(4096, columns=["path", "embedding"]):
            vectors = batch["embedding"].flatten().to_numpy().reshape(len(batch), -1)
            yield from zip(batch["path"].to_pylist(), vectors, strict=True)
