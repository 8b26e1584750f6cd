"""The Responses API's items, to and from a chat's messages."""

import re
from collections.abc import Iterator
from typing import Any

from tenuto.models.chat.messages import Message, parts_of, tool_call
from tenuto.serve.http.errors import invalid

Item = dict[str, Any]

_OUTPUT_ID = re.compile(r"(?:msg|rs|fc)_([0-9a-f]+)(?:_\d+)?")


def as_messages(given: str | list[Item]) -> list[Message]:
    """A thought, the text after it and the calls after that are one assistant message."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages: list[Message] = []
    thought: Message | None = None
    for index, item in enumerate(given):
        before, thought = thought, None
        match item:
            case {"type": "reasoning"}:
                thought = before or {"role": "assistant", "content": "", "reasoning_content": []}
                thought["reasoning_content"] += _thought_texts(item)
                messages += [] if before else [thought]
            case {"type": "function_call", "call_id": id, "name": _, "arguments": arguments}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                call = tool_call(id, full_name(item), arguments)
                messages[-1].setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output)})
            case {"role": "assistant", "content": content} if before:
                before["content"] = _parts(content)
            case {"role": role, "content": content} if item.get("type") in ("message", None):
                messages.append({"role": role, "content": _parts(content)})
            case _:
                kinds = "a message, reasoning, a function_call or a function_call_output"
                raise invalid(f"input[{index}] must be {kinds}, with all its fields", "input")
    # A thought that is only another server's encrypted one leaves nothing.
    for message in messages:
        if message.get("reasoning_content") == []:
            del message["reasoning_content"]
            message["is_blank"] = not (message["content"] or "tool_calls" in message)
    return [message for message in messages if not message.pop("is_blank", False)]


def full_name(function: Item) -> Any:
    namespace, name = function.get("namespace"), function.get("name")
    return f"{namespace}.{name}" if namespace and isinstance(name, str) else name


def referenced_id(item: Item) -> str | None:
    """If it is only a reference to an earlier response's output."""
    is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
    return str(item.get("id")) if is_reference else None


def output_id(kind: str, response_id: str) -> str:
    return response_id.replace("resp", kind, 1)


def response_id_of(item_id: str) -> str | None:
    found = _OUTPUT_ID.fullmatch(item_id)
    return found and f"resp_{found[1]}"


def message_item(id: str, status: str, content: list[Item], role: str = "assistant") -> Item:
    return {"type": "message", "id": id, "role": role, "status": status, "content": content}


def text_part(text: str, logprobs: list[Any]) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def reasoning_item(id: str, text: str) -> Item:
    return {"type": "reasoning", "id": id, "summary": [], "content": [reasoning_part(text)]}


def reasoning_part(text: str) -> Item:
    return {"type": "reasoning_text", "text": text}


def call_item(id: str, call: dict[str, Any]) -> Item:
    named = {"type": "function_call", "id": id, "call_id": call["id"], "status": "completed"}
    return named | dict(call["function"])


def as_items(messages: list[Message]) -> list[Item]:
    items = (item for message in messages for item in _items_of(message))
    return [item | {"id": f"item_{number}"} for number, item in enumerate(items)]


def _items_of(message: Message) -> Iterator[Item]:
    role, content = message["role"], message["content"]
    if role == "assistant":
        if thought := message.get("reasoning_content"):
            yield reasoning_item("", thought)
        if content or "tool_calls" not in message:
            yield message_item("", "completed", [text_part(content, [])])
        yield from (call_item("", call) for call in message.get("tool_calls", ()))
        return
    parts = [
        {"type": "input_text", "text": part["text"]}
        if "text" in part
        else {"type": "input_image", "file_id": part["id"], "detail": "auto"}
        for part in parts_of(message)
    ]
    if role == "tool":
        result = {"call_id": message.get("tool_call_id", ""), "status": "completed"}
        yield {"type": "function_call_output", **result, "output": parts}
    else:
        yield message_item("", "completed", parts, role)


def _thought_texts(item: Item) -> list[object]:
    """Some clients keep only a summary."""
    parts = item.get("content") or item.get("summary") or []
    if not isinstance(parts, list):
        raise invalid("a reasoning item's content is a list of parts", "input")
    return [part.get("text") if isinstance(part, dict) else part for part in parts]


def _parts(content: object) -> object:
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: object) -> object:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "input_image"}:
            raise invalid("an input_image needs an image_url; this server keeps no files", "input")
    return part
