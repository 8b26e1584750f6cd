"""Tools' parameters, for a template that writes them in its own notation and leaves some out."""

from typing import Any

from tenuto.models.chat.schemas import Json, target
from tenuto.models.chat.template.quirks import Quirks
from tenuto.models.chat.tools import Tool

DISGUISE = "\ud803"
"""Follows a name that a template would take for a keyword. It is taken out of the prompt."""
MAX_INLINED_CHARACTERS = 2**18
"""For all tools. A few references to references can stand for a huge schema."""
MAX_INLINED_DEPTH = 8

_KEYWORDS = {"description", "type", "properties", "required", "nullable"}
_LEAST_CHARACTERS = 256
"""What each look-up counts as, found or not."""


def with_plain_parameters(tools: list[Tool], quirks: Quirks) -> list[Tool]:
    if not (quirks.no_references or quirks.no_keyword_names):
        return tools
    writer = _Writer(quirks)
    return [tool | {"function": writer.function(tool["function"])} for tool in tools]


class _Writer:
    def __init__(self, quirks: Quirks) -> None:
        self._quirks, self._room = quirks, MAX_INLINED_CHARACTERS

    def function(self, function: Json) -> Json:
        whole = function.get("parameters")
        return function | {"parameters": self._plain(whole, whole, ())} if whole else function

    def _plain(self, part: Any, whole: Json, within: tuple[str, ...]) -> Any:
        """`within` has the references that led here."""
        if not isinstance(part, dict):
            return part
        part = _only_choice(part) if self._quirks.no_references else dict(part)
        if "$ref" in part and (found := self._follow(part["$ref"], whole, within)):
            within = (*within, part.pop("$ref"))
            return self._plain(found | part, whole, within)
        if "items" in part:
            part["items"] = self._plain(part["items"], whole, within)
        if isinstance(properties := part.get("properties"), dict):
            hidden = _KEYWORDS if self._quirks.no_keyword_names else ()
            part["properties"] = {
                (name + DISGUISE if name in hidden else name): self._plain(each, whole, within)
                for name, each in properties.items()
            }
        return part

    def _follow(self, reference: object, whole: Json, within: tuple[str, ...]) -> Json | None:
        is_endless = reference in within or len(within) == MAX_INLINED_DEPTH or self._room < 0
        if is_endless or not self._quirks.no_references:
            return None
        found = target(whole, reference)
        self._room -= max(len(str(found)), _LEAST_CHARACTERS)
        return found if isinstance(found, dict) else None


def _only_choice(part: Json) -> Json:
    """pydantic writes an optional value as a choice between it and null."""
    for key in ("anyOf", "allOf"):
        choices = part[key] if isinstance(part.get(key), list) else []
        others = [each for each in choices if each != {"type": "null"}]
        if len(others) == 1 and isinstance(others[0], dict):
            nullable = {"nullable": True} if len(choices) > 1 else {}
            return others[0] | nullable | {k: v for k, v in part.items() if k != key}
    return dict(part)
