"""The Responses API's items, and the messages that they make."""

import re
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, cast

from tenuto.identity import digest
from tenuto.models.chat.messages import Message, tool_call
from tenuto.models.chat.template import is_mid_thought
from tenuto.serve.http.errors import invalid
from tenuto.serve.openai.responses import custom_tools

Item = dict[str, Any]

_OUTPUT_ID = re.compile(r"(?:msg|rs|fc)_([0-9a-f]+)(?:_[0-9a-f]+)?")


def as_messages(
    given: str | list[Item], field: str = "input", begun: Message | None = None
) -> list[Message]:
    """A thought, the text after it and the calls after that are one assistant message.

    `begun` is such a message that the first item `continues`.
    """
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    thought = deepcopy(begun)
    messages = [thought] if thought else []
    for index, item in enumerate(map(custom_tools.as_function_item, given)):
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
                kinds = "a message, reasoning, or a function's or custom tool's call or output"
                fault = f"(type {item.get('type')!r:.40}) must be {kinds}, with all its fields"
                raise invalid(f"{field}[{index}] {fault}", field)
    # A thought that is only another server's encrypted one leaves nothing.
    for message in messages:
        if message.get("reasoning_content") == []:
            del message["reasoning_content"]
            message["is_blank"] = not (message["content"] or "tool_calls" in message)
    return [message for message in messages if not message.pop("is_blank", False)]


def continues(item: Item, message: Message) -> bool:
    if item.get("type") in ("function_call", "custom_tool_call"):
        return bool(message["role"] == "assistant")
    is_only_thought = is_mid_thought(message) and "tool_calls" not in message
    is_text = item.get("role") == "assistant" and item.get("type") in ("message", None)
    return is_only_thought and is_text


def full_name(function: Item) -> Any:
    namespace, name = function.get("namespace"), function.get("name")
    return f"{namespace}.{name}" if namespace and isinstance(name, str) else name


def referenced_id(item: Item) -> str | None:
    """If it is only a reference to an earlier response's output."""
    is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
    return str(item.get("id")) if is_reference else None


def label_of(response_id: str) -> str:
    """That of its reply's message, whose items then have the ids of its output."""
    return response_id.removeprefix("resp_")


def output_id(kind: str, response_id: str) -> str:
    return f"{kind}_{label_of(response_id)}"


def response_id_of(item_id: str) -> str | None:
    found = _OUTPUT_ID.fullmatch(item_id)
    return found and f"resp_{found[1]}"


def file_id(image_id: str, owner: str) -> str:
    """`owner` is `conversations/ID` or `responses/ID`, whose session holds the image."""
    return f"{owner}/{image_id}"


def listed_images(given: list[Item]) -> Iterator[tuple[list[Any], int, str]]:
    """Each image that is named by a `file_id`: the parts that it is among, its index, and that."""
    for item in given:
        parts = item.get("content") or item.get("output")
        for index, part in enumerate(parts if isinstance(parts, list) else ()):
            match part:
                case {"type": "input_image", "file_id": str(id)} if not part.get("image_url"):
                    yield cast(list[Any], parts), index, id


def message_item(id: str, status: str, content: list[Item], role: str = "assistant") -> Item:
    return {"type": "message", "id": id, "role": role, "status": status, "content": content}


def text_part(text: str, logprobs: list[Any]) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def reasoning_item(id: str, text: str) -> Item:
    return {"type": "reasoning", "id": id, "summary": [], "content": [reasoning_part(text)]}


def reasoning_part(text: str) -> Item:
    return {"type": "reasoning_text", "text": text}


def call_items(label: str, calls: list[dict[str, Any]]) -> Iterator[Item]:
    """Their ids do not go by place, so deleting one renames no other."""
    repeats: Counter[str] = Counter()
    for call in calls:
        repeats[call["id"]] += 1
        id = f"fc_{label}_{digest((call['id'], repeats[call['id']])).hex()[:8]}"
        named = {"type": "function_call", "id": id, "call_id": call["id"], "status": "completed"}
        yield named | call["function"]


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
            raise invalid("an input_image needs an image_url, or a listed item's file_id", "input")
    return part
