"""Translate the authors' settings to nerp's options and recipe fields."""

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nerp.evaluation.paper_settings.repository import Settings

# Fallbacks for the defaults that the repository's `train.py` does not set.
DEFAULTS: Settings = {"TEST.TAU": 0.0, "TEST.THRES": 2.0, "TEST.ENTROPY_THRES": 1.0, "TEST.FLIP_RULE": "OR"}
MAX_CONFIDENCE = 0.6  # hard-coded in the authors' flip
# Other values would scale the term that a residual prior subtracts, which nerp does not support.
NEUTRAL_VALUES = {"TEST.TEXT_PRIOR_COE": 1.0, "TEST.IMAGE_PRIOR_COE": 1.0}
SWITCHES = ("TEST.RESIDUAL_TEXT_PRIOR", "TEST.RESIDUAL_IMAGE_PRIOR", "TEST.FLIP_BY_ENTROPY", "TEST.FLIP_BY_PROB")

# The function that reads each recipe field from the authors' configuration, whose block indices start at 1.
COMMON_RECIPE_READERS: dict[str, Callable[[Settings], Any]] = {
    "optimiser": lambda settings: settings["OPTIM.NAME"],
    "rate": lambda settings: float(settings["OPTIM.LR"]),
    "epochs": lambda settings: settings["OPTIM.MAX_EPOCH"],
    "warmup_rate": lambda settings: float(settings["OPTIM.WARMUP_CONS_LR"]) if settings["OPTIM.WARMUP_EPOCH"] else 0.0,
    "batch": lambda settings: settings["DATALOADER.TRAIN_X.BATCH_SIZE"],
    "crop_area": lambda settings: ast.literal_eval(str(settings["INPUT.RRCROP_SCALE"]))[0],
}
TUNER_RECIPE_READERS: dict[str, dict[str, Callable[[Settings], Any]]] = {
    "cocoop": {"tokens": lambda settings: settings["TRAINER.COCOOP.N_CTX"]},
    "mma": {
        "first_block": lambda settings: settings["TRAINER.MMADAPTER.ADAPTER_START"] - 1,
        "blocks": lambda settings: (
            settings["TRAINER.MMADAPTER.ADAPTER_END"] - settings["TRAINER.MMADAPTER.ADAPTER_START"] + 1
        ),
        "hidden": lambda settings: settings["TRAINER.MMADAPTER.ADAPTER_DIM"],
        "scale": lambda settings: settings["TRAINER.MMADAPTER.ADAPTER_SCALE"],
    },
    "mmrl": {
        "tokens": lambda settings: settings["TRAINER.MMRL.N_REP_TOKENS"],
        "space": lambda settings: settings["TRAINER.MMRL.REP_DIM"],
        "first_block": lambda settings: settings["TRAINER.MMRL.REP_LAYERS"][0] - 1,
        "blocks": lambda settings: len(settings["TRAINER.MMRL.REP_LAYERS"]),
        "class_share": lambda settings: settings["TRAINER.MMRL.ALPHA"],
        "anchor_weight": lambda settings: settings["TRAINER.MMRL.REG_WEIGHT"],
    },
    "promptsrc": {
        "tokens": lambda settings: settings["TRAINER.PROMPTSRC.N_CTX_TEXT"],
        "vision_tokens": lambda settings: settings["TRAINER.PROMPTSRC.N_CTX_VISION"],
        "text_blocks": lambda settings: settings["TRAINER.PROMPTSRC.PROMPT_DEPTH_TEXT"] - 1,
        "vision_blocks": lambda settings: settings["TRAINER.PROMPTSRC.PROMPT_DEPTH_VISION"] - 1,
        "text_weight": lambda settings: settings["TRAINER.PROMPTSRC.TEXT_LOSS_WEIGHT"],
        "image_weight": lambda settings: settings["TRAINER.PROMPTSRC.IMAGE_LOSS_WEIGHT"],
        "average_epoch": lambda settings: settings["TRAINER.PROMPTSRC.GPA_MEAN"],
        "average_spread": lambda settings: settings["TRAINER.PROMPTSRC.GPA_STD"],
    },
}


def translate_flip_options(settings: Settings) -> dict[str, Any]:
    settings = DEFAULTS | settings
    options = {"tau": settings["TEST.TAU"], "delta": settings["TEST.THRES"]}
    for modality in ("text", "image"):
        options[f"{modality}_prior"] = (
            "residual" if settings.get(f"TEST.RESIDUAL_{modality.upper()}_PRIOR") else "plain"
        )
    if settings.get("TEST.FLIP_BY_ENTROPY"):
        options["min_entropy"] = settings["TEST.ENTROPY_THRES"]
    if settings.get("TEST.FLIP_BY_PROB"):
        options["max_confidence"] = MAX_CONFIDENCE
    if "min_entropy" in options or "max_confidence" in options:
        options["rule"] = "or" if settings["TEST.FLIP_RULE"] == "OR" else "and"
    return options


def find_unsupported_settings(settings: Settings) -> list[str]:
    """Return the names of the flip `settings` that have no equivalent option in nerp."""
    supported = {*DEFAULTS, *SWITCHES}
    names = [name for name in settings if name.startswith("TEST.") and name not in supported]
    return [name for name in names if settings[name] != NEUTRAL_VALUES.get(name)]


def translate_recipe(tuner: str, settings: Settings) -> dict[str, Any]:
    """Return the recipe fields of `tuner` that `settings` defines."""
    values = {}
    for name, read_value in (COMMON_RECIPE_READERS | TUNER_RECIPE_READERS[tuner]).items():
        with suppress(KeyError):
            values[name] = read_value(settings)
    return values
