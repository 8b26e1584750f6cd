"""Messages in OpenAI's shape, checked and brought to one form."""

import json
from collections.abc import Callable, Mapping
from itertools import groupby, takewhile
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.models.chat.tools import as_json

Message = dict[str, Any]
Part = dict[str, str]
"""`{"type": "text", "text": ...}` or `{"type": "image", "id": ...}`. Text alone has no parts."""
ReadMedia = Callable[[object, str], list[Part]]
"""Makes image parts of something that is not text, or refuses it. It is also told its place."""

# Many templates leave out a role that they do not know, so "developer" becomes its older name.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


def refuse_media(media: object, where: str) -> list[Part]:
    kind = media.get("type") if isinstance(media, Mapping) else type(media).__name__
    raise InvalidInput(
        f"{where} must be text, not {kind!s:.40}: this model takes no other kind of content"
    )


def parse_messages(messages: object, read: ReadMedia = refuse_media) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise InvalidInput(f"messages must be a list, not {type(messages).__name__}")
    return [_parse_message(each, f"messages[{i}]", read) for i, each in enumerate(messages)]


def _parse_message(message: object, where: str, read: ReadMedia) -> Message:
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
    if role not in ("user", "tool") and read is not refuse_media:
        read = _refuse_outside_user_message
    content = parse_content(content, f"{where}.content", read)
    parsed: Message = {"role": _ROLES[role], "content": content}
    for name in ("name", "tool_call_id", "label"):
        if message.get(name) is not None:
            parsed[name] = parse_text(message[name], f"{where}.{name}")
    # vLLM's and OpenRouter's clients know a thought as `reasoning`.
    for name in ("reasoning", "reasoning_content"):
        if role == "assistant" and message.get(name) not in (None, ""):
            parsed["reasoning_content"] = parse_text(message[name], f"{where}.{name}")
    if calls:
        if not isinstance(calls, list | tuple):
            raise InvalidInput(f"{where}.tool_calls must be a list")
        parsed["tool_calls"] = [_parse_call(call, f"{where}.tool_calls") for call in calls]
    return parsed


def _parse_call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"id": str(id), "function": {"name": str(name), "arguments": str(arguments)}}:
            return tool_call(*(parse_text(text, where) for text in (id, name, arguments)))
        case {"id": str(id), "function": {"name": str(name), "arguments": dict(given)}}:
            arguments = json.dumps(as_json(given, where), ensure_ascii=False)
            return tool_call(parse_text(id, where), parse_text(name, where), arguments)
    raise InvalidInput(f"each of {where} needs an id, and a function's name and arguments")


def unlabelled(message: Message) -> Message:
    """A `label` is the caller's name for a message, which the model never sees."""
    if "label" not in message:
        return message
    return {name: value for name, value in message.items() if name != "label"}


def tool_call(id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_content(content: object, where: str, read: ReadMedia) -> str | list[Part]:
    if isinstance(content, str):
        return _valid(content, where)
    if not isinstance(content, list | tuple):
        return content_of(_parse_part(content, where, read))
    parts = (_parse_part(part, f"{where}[{i}]", read) for i, part in enumerate(content))
    return content_of([part for some in parts for part in some])


def parse_text(content: object, where: str) -> str:
    """Text, or a list of texts and text parts, as one string."""
    return str(parse_content(content, where, _refuse_all_but_text))


def content_of(parts: list[Part]) -> str | list[Part]:
    """Texts in a row become lines of one."""
    merged: list[Part] = []
    for kind, run in groupby(parts, lambda part: part["type"]):
        same = list(run)
        merged += [_text("\n".join(part["text"] for part in same))] if kind == "text" else same
    has_images = any(part["type"] == "image" for part in merged)
    return merged if has_images else "".join(part["text"] for part in merged)


def parts_of(message: Message) -> list[Part]:
    content = message["content"]
    return [_text(content)] if isinstance(content, str) else content


def opening(messages: list[Message]) -> list[Message]:
    """The system messages at the start, which are never dropped."""
    return list(takewhile(lambda message: message["role"] == "system", messages))


def image_ids(messages: list[Message]) -> list[str]:
    return [part["id"] for each in messages for part in parts_of(each) if part["type"] == "image"]


def _parse_part(part: object, where: str, read: ReadMedia) -> list[Part]:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return [_text(_valid(text, where))]
        case {"type": "refusal", "refusal": str(text)}:
            return [_text(_valid(text, where))]
        case {"type": "input_audio"}:  # An engine that listens has made text of a turn's own.
            raise InvalidInput(
                f"{where} is input_audio, which is heard only in a turn's user messages, by an "
                "engine with listen= (--listen); send it there, or give its text"
            )
    return read(part, where)


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _valid(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{where} is not valid Unicode at character {error.start}") from None
    return text


def _refuse_all_but_text(content: object, where: str) -> list[Part]:
    raise InvalidInput(f"{where} must be text, not {type(content).__name__}")


def _refuse_outside_user_message(media: object, where: str) -> list[Part]:
    raise InvalidInput(f"{where} must be text: images go in user messages and tools' results")
