"""Reject invalid class names, and warn of names that make poor prompts."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nerp.data.classes.names import SPREADSHEET_ERROR, WORDNET_ID, is_all_numeric, make_match_key
from nerp.data.classes.prompt_text import ClassText, flatten_class_texts
from nerp.data.file_listing import IMAGE_SUFFIXES
from nerp.data.readers.class_directories import GENERIC_NAME
from nerp.data.readers.split_names import parse_split_name
from nerp.data.text_files import parse_literal
from nerp.errors import NerpError, format_truncated_list

logger = logging.getLogger(__name__)

CLIP_VOCABULARY_SIZE = 49408  # identifies CLIP's tokenizer, which was trained on English text
# Comments, markup, control characters, Python reprs, totals and placeholders.
SUSPICIOUS_NAME = re.compile(
    r"""#\D.*|[-*•] .+|\*\*.+\*\*|.*</\w+>.*|.*[\x00-\x1f].*|".+"|'.+'|\[.+\]|\{.+\}"""
    r"|b'.*'|tensor\(.*\)|[Tt]otal\b\W*\d*|None|\?+|TODO|TBD"
)


def check_names(names: Sequence[str], source: Path) -> None:
    """Reject `names` that are spreadsheet errors, lists or image file names."""
    for name in names:
        if SPREADSHEET_ERROR.fullmatch(name):
            raise NerpError(f"{source} has the spreadsheet error {name!r} as a class name; correct that cell.")
        if name.startswith(("[", "{")) and parse_literal(name):
            raise NerpError(f"{source} has the list {name[:40]!r} as a class name; give each class one name.")
    if names and all(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
        raise NerpError(f"{source} has file names such as {names[0]!r} instead of class names.")


def warn_of_suspicious_names(names: Sequence[str], texts: Sequence[ClassText], source: Path) -> None:
    """Warn of `names` that are probably not classes, and of prompt `texts` that are ids or near duplicates."""
    prompts, _ = flatten_class_texts(texts)
    wordnet_ids = list(filter(WORDNET_ID.fullmatch, prompts))
    if is_all_numeric(prompts):
        logger.warning("The classes of %s are numbers, which make poor prompts; name them with --classes.", source)
    elif wordnet_ids:
        logger.warning(
            "Ids such as %r carry no meaning in a prompt, so only labelled images distinguish these classes; "
            "name them with --classes.",
            wordnet_ids[0],
        )
    suspicious_names = _find_suspicious_names(names)
    if suspicious_names:
        logger.warning(
            "These classes of %s may not be meant as classes: %s", source, format_truncated_list(suspicious_names)
        )
    duplicate_pairs = [f"{names[first]} / {names[second]}" for first, second in _find_near_duplicates(texts)]
    if duplicate_pairs:
        logger.warning(
            "These classes have nearly the same prompt, but are not merged: %s", format_truncated_list(duplicate_pairs)
        )


def warn_if_not_english(texts: Sequence[ClassText], backbone_config: Mapping[str, Any]) -> None:
    """Warn if `texts` are not English and `backbone_config` has an English-only tokenizer.

    Only non-ASCII letters are detected, so German without umlauts passes.
    """
    text_config = backbone_config.get("text_cfg", {})
    if text_config.get("vocab_size", CLIP_VOCABULARY_SIZE) != CLIP_VOCABULARY_SIZE or text_config.get("hf_model_name"):
        return
    prompts, _ = flatten_class_texts(texts)
    non_ascii = [text for text in prompts if any(letter.isalpha() and not letter.isascii() for letter in text)]
    # Occasional accents, as in "café", are accepted as English.
    if 3 * len(non_ascii) > len(prompts) or not all(re.search("[A-Za-z]", text) for text in non_ascii):
        logger.warning(
            "This backbone was trained on English text, and encodes names such as %s poorly; give English names in "
            "--classes, or use --backbone ViT-B-16-SigLIP2.",
            format_truncated_list(non_ascii),
        )


def _find_suspicious_names(names: Sequence[str]) -> list[str]:
    suspicious_names = [name for name in names if SUSPICIOUS_NAME.fullmatch(name) or GENERIC_NAME.fullmatch(name)]
    split_names = list(filter(parse_split_name, names))
    if len(split_names) > 1:
        suspicious_names += split_names
    non_numeric_names = [name for name in names if not is_all_numeric([name])]
    if 4 * len(non_numeric_names) <= len(names):
        suspicious_names += non_numeric_names
    return list(dict.fromkeys(suspicious_names))


def _find_near_duplicates(texts: Sequence[ClassText]) -> list[tuple[int, int]]:
    """Return (earlier label, label) for each class whose `texts` nearly equal those of an earlier class."""
    first_label_by_key: dict[frozenset[str], int] = {}
    pairs = []
    for label, class_text in enumerate(texts):
        prompts, _ = flatten_class_texts([class_text])
        first_label = first_label_by_key.setdefault(frozenset(map(_make_fuzzy_key, prompts)), label)
        if first_label != label:
            pairs.append((first_label, label))
    return pairs


def _make_fuzzy_key(text: str) -> str:
    """Remove case, accents, spaces, hyphens, surrounding punctuation and a plural s from `text`."""
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", make_match_key(text)))
    return re.sub(r"(?<=[^\W\d])[ -](?=\w)|(?<=\w\w\w)s$", "", unaccented.strip(".,;:!?'\" ")) or text
