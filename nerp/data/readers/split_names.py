"""Recognize train, val and test in directory names, file names and split columns."""

import re
from functools import lru_cache

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
STOP_WORDS = r"(?:data|dataset|dir|files|folder|images?|imgs?|set|split)"


def extract_split_name(name: str) -> tuple[str | None, str]:
    """Return the split that a word of `name` denotes, and the remaining words: ("train", "seg") for `seg_train2`."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]
    stems = [re.sub(f"{STOP_WORDS}+$", "", word) for word in words]
    split = next((SPLIT_ALIASES[stem] for stem in stems if stem in SPLIT_ALIASES), None)
    return split, " ".join(stem for stem in stems if stem and stem not in SPLIT_ALIASES)


@lru_cache(maxsize=256)
def parse_split_name(name: str) -> str | None:
    """Return the split that `name` denotes, as `Training Set` and `val2017` do, or None if it has other words."""
    split, qualifier = extract_split_name(name)
    return None if qualifier else split
