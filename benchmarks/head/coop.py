"""Problems whose prototypes CoOp tuned on the first half of the classes, from the cached features."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from benchmarks.head.data import BACKBONES, get_cache_path
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.config.options import EncoderOptions
from nerp.models.tuners.registry import create_tuner, get_recipe_type
from nerp.pipeline.context import RunContext
from nerp.utils.arrays import rank_in_group

BACKBONE = "B32"
MAX_CLASS_COUNT = 12
SHOTS = 8
STEP_COUNT = 30  # of full-batch SGD, with CoOp's learning rate and momentum


def iter_coop_problems(data, problems):
    """The tuning shots are excluded from each problem's images."""
    for problem in problems:
        dataset = problem.dataset
        if problem.backbone != BACKBONE or len(dataset.prototypes) > MAX_CLASS_COUNT:
            continue
        order = dataset.labels.argsort(kind="stable")
        is_shot = rank_in_group(dataset.labels[order]) < SHOTS
        path = get_cache_path(data, BACKBONE, problem.dataset_name, "coop")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, prototypes=_tune_prototypes(data, dataset, order[is_shot]))
        with np.load(path) as arrays:
            prototypes = arrays["prototypes"]
        rows = order[~is_shot]
        tuned = replace(dataset, features=dataset.features[rows], labels=dataset.labels[rows], prototypes=prototypes)
        yield replace(problem, group="coop", dataset=tuned)


def _tune_prototypes(data, dataset, rows):
    names = [name.replace("_", " ") for name in dataset.names.tolist()]
    base_count = (len(names) + 1) // 2
    rows = rows[dataset.labels[rows] < base_count]
    features = torch.from_numpy(dataset.features[rows])
    labels = torch.from_numpy(dataset.labels[rows])
    recipe = get_recipe_type("coop").from_published("coop", None, {})
    templates = recipe.resolve_templates(None)
    with closing(RunContext(EncoderOptions.load(workspace=data.workspace, precision="fp32", device="cpu"))) as context:
        backbone = resolve_backbone(context.workspace, *BACKBONES[BACKBONE])
        tuner = create_tuner("coop", recipe, backbone)
        with context.acquire_model(backbone) as clip, torch.enable_grad():
            prompts = tuner.build_prompts(clip, names[:base_count], templates, training=True)
            tuner.initialize_from_backbone(clip, prompts)
            optimizer = torch.optim.SGD(tuner.parameters(), lr=recipe.rate, momentum=0.9)
            for _ in range(STEP_COUNT):
                optimizer.zero_grad()
                tuner.compute_loss(clip, features, labels, prompts).backward()
                optimizer.step()
            return tuner.encode_text(clip, tuner.build_prompts(clip, names, templates, training=False)).detach().numpy()
