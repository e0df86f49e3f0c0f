"""Image files to Parquet as in `nerp encode`, including hashing and the feature cache."""

from functools import partial

import torch

from benchmarks.speed import baselines
from benchmarks.speed.harness import Result, check_cosine, time_interleaved
from benchmarks.speed.models import load_dataset, load_open_clip_model, load_pipeline, sample_evenly
from nerp.data.dataset import Split, find_images
from nerp.pipeline import feature_cache

DATASETS = ("eurosat", "oxford_flowers", "cifar100")
MAX_CHECKED_IMAGES = 256


def compare_with_open_clip(config, target_speedup=1.5):
    pipeline = load_pipeline(config)
    model = load_open_clip_model(config).requires_grad_(True)
    paths = _select_paths(config, 256)  # with fewer, the DataLoader's startup inflates the ratio

    def run_baseline(paths=paths, dtype=pipeline.clip.dtype):
        output_path = config.scratch_directory / "baseline.parquet"
        return baselines.encode_files(model, pipeline.backbone.preprocess, paths, dtype, output_path)

    run_baseline(paths[:32])
    _encode_files(pipeline, paths[:32])
    baseline, timing = time_interleaved(run_baseline, partial(_encode_files, pipeline, paths))
    expected = baselines.read_features(run_baseline(paths[:MAX_CHECKED_IMAGES], torch.float32))
    check = check_cosine(baselines.read_features(timing.output)[:MAX_CHECKED_IMAGES], expected, 0.999)
    workload = _describe_workload(pipeline, paths)
    yield Result(workload, baselines.ENCODING_LOOP, baseline.seconds, timing.seconds, target_speedup, check, len(paths))


def compare_with_engines(config):
    """Compare the default precision and int8 with the faster of ONNX Runtime and OpenVINO."""
    from benchmarks.speed.engines import select_fastest_engines

    default_pipeline = load_pipeline(config)
    int8_pipeline = load_pipeline(config, "int8")
    paths = _select_paths(config, 60)
    engines = select_fastest_engines(
        load_open_clip_model(config),
        default_pipeline.backbone.preprocess,
        default_pipeline.context.precision,
        paths,
        config.scratch_directory,
    )
    encoders = [partial(_encode_files, default_pipeline), partial(_encode_files, int8_pipeline)]
    for index, engine in enumerate(engines):
        encoders.append(partial(engine.encode_files, output_path=config.scratch_directory / f"engine-{index}.parquet"))
    for encode in encoders:
        encode(paths[:4])
    default_timing, int8_timing, *engine_timings = time_interleaved(*(partial(encode, paths) for encode in encoders))

    seconds_by_engine = {str(engine): timing.seconds for engine, timing in zip(engines, engine_timings, strict=True)}
    for engine, seconds in seconds_by_engine.items():
        yield f"{len(paths) / seconds:.2f} images a second in {engine}"
    fastest = min(seconds_by_engine, key=seconds_by_engine.get)
    expected = baselines.read_features(engine_timings[0].output)
    for pipeline, timing, target_speedup, min_cosine in (
        (default_pipeline, default_timing, 1.05, 0.999),
        (int8_pipeline, int8_timing, 1.5, 0.98),
    ):
        check = check_cosine(baselines.read_features(timing.output), expected, min_cosine)
        workload = _describe_workload(pipeline, paths)
        yield Result(workload, fastest, seconds_by_engine[fastest], timing.seconds, target_speedup, check, len(paths))


def _encode_files(pipeline, paths):
    pipeline.clear_cache()
    output_path = pipeline.context.workspace.root / "nerp.parquet"
    files = Split.from_items((path, 0) for path in paths)
    feature_cache.write_features_to_parquet(pipeline.context, pipeline.backbone, files, output_path)
    return output_path


def _describe_workload(pipeline, paths):
    return f"{len(paths):,} files to Parquet in {pipeline.context.precision} on {pipeline.context.device}"


def _select_paths(config, default_count):
    count = config.count or default_count
    if config.images:
        return sample_evenly(find_images([config.images]).paths, count)
    splits = [load_dataset(config, name).train for name in DATASETS]
    return [path for split in splits for path in sample_evenly(split.paths, count // len(splits))]
