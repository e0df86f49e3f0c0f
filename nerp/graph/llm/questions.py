"""The LLM prompt for one class, and the validation of its reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from string import Template
from typing import Any

from pydantic import BaseModel, ValidationError

from nerp import prompts
from nerp.data.classes.names import NameIndex
from nerp.graph.graph import Answer
from nerp.utils.hashing import fingerprint

SYSTEM_TEMPLATE = Template(prompts.read_prompt_file("confusable_system.txt").strip())
USER_TEMPLATE = Template(prompts.read_prompt_file("confusable_user.txt").strip())

# A class list within both limits is sent in full. With a longer one, each class gets a shortlist.
MAX_PROMPT_CLASSES = 200
MAX_PROMPT_BYTES = 12_000
SHORTLIST_SIZE = 32

FENCED_JSON = re.compile(r"```(?:json)?\s*(\{.*\})\s*```", re.DOTALL | re.IGNORECASE)


class InvalidReplyError(Exception):
    """An unusable reply, with its `text`. The request can be retried."""

    def __init__(self, description: str, text: str) -> None:
        super().__init__(description)
        self.text = text


class Reply(BaseModel):
    confusable: list[str]


@dataclass(frozen=True)
class Question:
    subject: str
    candidates: tuple[str, ...]
    """Sorted. A full class list includes `subject`, so that all its questions have the same prefix and schema."""
    domain: str
    neighbour_count: int

    @property
    def messages(self) -> list[Any]:
        """The chat messages. The text common to all questions comes first, for the server's prefix cache."""
        system = SYSTEM_TEMPLATE.substitute(domain=self.domain, neighbours=self.neighbour_count)
        user = USER_TEMPLATE.substitute(candidates=_to_json(self.candidates), subject=_to_json(self.subject))
        return [{"role": "system", "content": system}, {"role": "user", "content": user}]

    @property
    def schema(self) -> dict[str, object]:
        # No `uniqueItems`: vLLM's grammar engine does not support it.
        items = {"type": "string", "enum": self.candidates}
        return {
            "type": "object",
            "properties": {"confusable": {"type": "array", "items": items, "maxItems": self.neighbour_count}},
            "required": ["confusable"],
            "additionalProperties": False,
        }

    @cached_property
    def key(self) -> str:
        return fingerprint(self.messages, self.schema)

    def parse_reply(self, reply: str) -> Answer:
        """Return the valid class names in `reply`. Raise `InvalidReplyError` if it is unusable."""
        reply_json = _extract_json(reply)
        try:
            names = [self._resolve_name(name) for name in Reply.model_validate_json(reply_json).confusable]
        except ValidationError:
            raise InvalidReplyError("malformed JSON", reply) from None
        other_names = [name for name in names if name != self.subject]
        valid_names = [name for name in other_names if name is not None]
        if other_names and not valid_names:  # unlike an empty list, this does not mean that no class is confusable
            raise InvalidReplyError("only unknown class names", reply_json)
        unique_names = tuple(dict.fromkeys(valid_names))
        return Answer(
            class_name=self.subject,
            named=unique_names[: self.neighbour_count],
            raw=reply,
            dropped_self=len(names) - len(other_names),
            dropped_unknown=len(other_names) - len(valid_names),
            dropped_repeated=len(valid_names) - len(unique_names),
        )

    def _resolve_name(self, name: str) -> str | None:
        """Return the canonical spelling of `name`, or None. An exact match skips building the index."""
        names = (self.subject, *self.candidates)
        return name if name in names else NameIndex(names).find_name(name)


def fits_in_prompt(classes: Sequence[str]) -> bool:
    return len(classes) <= MAX_PROMPT_CLASSES and len(_to_json(classes).encode()) <= MAX_PROMPT_BYTES


def compute_prompt_hash(domain: str, neighbour_count: int) -> str:
    return fingerprint(SYSTEM_TEMPLATE.template, USER_TEMPLATE.template, domain, neighbour_count)


def _extract_json(reply: str) -> str:
    """Strip the reasoning and the Markdown fence that `reply` can contain if the server ignores the schema."""
    if reply.lstrip().startswith("{"):  # any tag or fence in it is part of a class name
        return reply
    content = reply.split("</think>", 1)[-1]
    match = FENCED_JSON.search(content)
    return match[1] if match and not content.lstrip().startswith("<think>") else content


def _to_json(value: object) -> str:
    """Serialize `value` as JSON, escaping the prefix of chat control tokens such as <|im_end|>."""
    return json.dumps(value, ensure_ascii=False).replace("<|", r"\u003c|")
