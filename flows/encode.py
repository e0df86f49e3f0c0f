"""`nerp encode` on a Dask cluster. On one machine that command needs no flow."""

from pathlib import Path
from typing import Any

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.config.options import ClusterOptions
from nerp.data.dataset import find_images
from nerp.flows.execution.dask_runner import connect_to_cluster
from nerp.flows.execution.launch import define_flow
from nerp.pipeline import feature_cache


@define_flow("encode", ClusterOptions)
def encode_on_cluster(images: list[Path], out: Path, **overrides: Any) -> tuple[int, dict[str, str]]:
    """Write the features of `images` to `out`. Return the image count, and the reason for each skipped file."""
    options = ClusterOptions.load(**overrides)
    split = find_images(images, options.workspace / "cache")
    with connect_to_cluster(options) as runner:
        context = runner.context
        backbone = resolve_backbone(context.workspace, options.backbone, options.pretrained)
        runner.encode_images(backbone, feature_cache.hash_images(context, split))
        return len(split), feature_cache.write_features_to_parquet(context, backbone, split, out)
