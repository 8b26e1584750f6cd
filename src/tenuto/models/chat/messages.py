"""Messages in OpenAI's shape, checked and brought to one form."""

from collections.abc import Mapping
from typing import Any

from tenuto.errors import InvalidInput

Message = dict[str, Any]

# Many templates leave out a role that they do not know, so "developer" becomes its older name.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def parse_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise InvalidInput(f"messages must be a list, not {type(messages).__name__}")
    return [_parse_message(each, f"messages[{index}]") for index, each in enumerate(messages)]


def _parse_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidInput(f"{where} must be a dictionary with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidInput(f"{where}.role must be one of {', '.join(_ROLES)}, not {role!r:.80}")
    return {"role": _ROLES[role], "content": parse_text(message.get("content"), f"{where}.content")}


def parse_text(content: object, where: str) -> str:
    """Text, or a list of texts and text parts, as one string."""
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, f"{where}[{i}]") for i, part in enumerate(content))
    if not isinstance(content, str):
        raise InvalidInput(f"{where} must be text, not {type(content).__name__}")
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{where} is not valid Unicode at character {error.start}") from None
    return content


def _part_text(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    raise InvalidInput(f"{where} must be text: this model takes no other kind of content")
