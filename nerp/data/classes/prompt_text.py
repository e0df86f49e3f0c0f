"""Build the prompt text of each class from its name, synonyms and descriptions."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from nerp.data.classes.names import make_match_key

# The value of a template's `{}`. The features of a class with several texts are averaged.
ClassText = str | tuple[str, ...]

LOWER = "[a-zß-öø-ÿ]"
UPPER = "[A-ZÀ-ÖØ-Þ]"
LETTER = f"(?:{LOWER}|{UPPER})"
ID_PREFIX = re.compile(r"(?P<id>n[0-9]{8}|[0-9]+)(?P<separator>\. ?|_| ?- ?)(?=[^\W\d_])")
SINGLE_TOKEN = re.compile(r"(?:[^\W_]|-)+")
WORD_BOUNDARY = re.compile(
    rf"(?<={LETTER}{{2}})-(?={LETTER})"  # blue-tit, but not T-shirt or COVID-19
    rf"|(?<={LETTER}{{2}}{LOWER})(?={UPPER})"  # SeaLake, but not iPhone or McLaren
    rf"|(?<={UPPER}{{2}})(?={UPPER}{LOWER}{{2}})"  # USBCable, but not DVDs
)


def split_into_words(names: Sequence[str], verbatim_indices: Collection[int] = ()) -> tuple[str, ...]:
    """Remove id prefixes from `names` and separate their words, except at `verbatim_indices`.

    A name is also unchanged if the result would collide with another name.
    """
    prefixes = [ID_PREFIX.match(name) for index, name in enumerate(names) if index not in verbatim_indices]
    padded_formats = {_get_prefix_format(prefix) for prefix in prefixes if prefix and re.match("0[0-9]", prefix["id"])}
    phrases = [
        name if index in verbatim_indices else _insert_spaces(_strip_id_prefix(name, padded_formats))
        for index, name in enumerate(names)
    ]
    originals_by_key = defaultdict(set)
    for name_key, phrase_key in zip(map(make_match_key, names), map(make_match_key, phrases), strict=True):
        originals_by_key[name_key].add(name_key)
        originals_by_key[phrase_key].add(name_key)
    return tuple(
        phrase if len(originals_by_key[make_match_key(phrase)]) == 1 else name
        for name, phrase in zip(names, phrases, strict=True)
    )


def build_class_text(name: str, synonyms: Sequence[str], descriptions: Sequence[str]) -> ClassText:
    """Return `name`, its `synonyms`, and "name, description" for each of `descriptions`, without duplicates."""
    # The template supplies the final full stop.
    described_names = [f"{name}, {description.removesuffix('.')}" for description in descriptions]
    text_by_key: dict[str, str] = {}
    for text in (name, *synonyms, *described_names):
        text_by_key.setdefault(make_match_key(text), text)
    return tuple(text_by_key.values()) if len(text_by_key) > 1 else name


def flatten_class_texts(class_texts: Sequence[ClassText]) -> tuple[list[str], list[int]]:
    """Return all texts of `class_texts` in order, and the number of texts of each class."""
    groups = [(texts,) if isinstance(texts, str) else texts for texts in class_texts]
    return [text for group in groups for text in group], list(map(len, groups))


def _get_prefix_format(prefix: re.Match[str]) -> tuple[int, str]:
    return len(prefix["id"]), prefix["separator"]


def _strip_id_prefix(name: str, padded_formats: Collection[tuple[int, str]]) -> str:
    """Remove a WordNet id, a list number, or a number whose (width, separator) is in `padded_formats` from `name`.

    The number in `10_dog` is an id if `01_cat` is also a class. Otherwise it is part of the name, as in `20_kph`.
    """
    prefix = ID_PREFIX.match(name)
    if not prefix:
        return name
    is_id = prefix["id"][0] == "n" or prefix["separator"][0] == "." or _get_prefix_format(prefix) in padded_formats
    return name[prefix.end() :] if is_id else name


def _insert_spaces(name: str) -> str:
    """Split `name` at hyphens and capitals, unless spaces or underscores already separate its words."""
    return WORD_BOUNDARY.sub(" ", name) if SINGLE_TOKEN.fullmatch(name) else name
