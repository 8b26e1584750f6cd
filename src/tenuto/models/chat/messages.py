"""Messages in OpenAI's shape, checked and brought to one form."""

from collections.abc import Mapping
from typing import Any

from tenuto.errors import InvalidInput

Message = dict[str, Any]

# Many templates leave out a role that they do not know, so "developer" becomes its older name.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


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
    for name in ("function_call", "audio", *(() if role == "assistant" else ("tool_calls",))):
        if message.get(name):
            raise InvalidInput(f"{where}.{name} is not supported in a {role} message")
    content, calls = message.get("content"), message.get("tool_calls")
    if content is None and role == "assistant":
        content = message.get("refusal") or ""
    parsed: Message = {"role": _ROLES[role], "content": parse_text(content, f"{where}.content")}
    for name in ("name", "tool_call_id"):
        if message.get(name) is not None:
            parsed[name] = parse_text(message[name], f"{where}.{name}")
    if calls:
        if not isinstance(calls, list | tuple):
            raise InvalidInput(f"{where}.tool_calls must be a list")
        parsed["tool_calls"] = [_parse_call(call, f"{where}.tool_calls") for call in calls]
    return parsed


def _parse_call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"id": str(id), "function": {"name": str(name), "arguments": str(arguments)}}:
            return tool_call(*(parse_text(text, where) for text in (id, name, arguments)))
    raise InvalidInput(f"each of {where} needs an id, and a function's name and arguments as text")


def tool_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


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
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise InvalidInput(f"{where} must be text: this model takes no other kind of content")
