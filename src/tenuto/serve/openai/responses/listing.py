"""A chat's messages as a list of items, each with an id that stays the same."""

import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from tenuto.errors import NotFound
from tenuto.identity import digest
from tenuto.models.chat.messages import Message, parts_of
from tenuto.serve.openai.responses import items
from tenuto.serve.openai.responses.items import Item

_LABEL = re.compile(r"[0-9a-f]{32,64}")


class _Page(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def of(self, messages: list[Message], owner: str) -> dict[str, Any]:
        found = as_items(messages, owner)[:: 1 if self.order == "asc" else -1]
        start = 0 if self.after is None else index_of(self.after, found) + 1
        stop = start + self.limit
        return as_list(found[start:stop], has_more=len(found) > stop)


Page = Annotated[_Page, Query()]


def as_list(found: list[Item], *, has_more: bool = False) -> dict[str, Any]:
    first, last = (found[0]["id"], found[-1]["id"]) if found else (None, None)
    ends = {"first_id": first, "last_id": last}
    return {"object": "list", "data": found, "has_more": has_more, **ends}


def index_of(id: str, found: list[Item]) -> int:
    for index, item in enumerate(found):
        if item["id"] == id:
            return index
    raise _missing(id)


def labelled(messages: list[Message]) -> list[Message]:
    return [{"label": secrets.token_hex(16)} | message for message in messages]


def as_items(messages: list[Message], owner: str = "") -> list[Item]:
    """`owner` is for the `file_id` of each image."""
    pairs = zip(messages, _labels(messages), strict=True)
    return [item for pair in pairs for item in _items_of(*pair, owner)]


def without(id: str, messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The messages from the one with this item on, and the same without the item."""
    pairs = list(zip(messages, _labels(messages), strict=True))
    for index, pair in enumerate(pairs):
        if any(item["id"] == id for item in _items_of(*pair)):
            # Equal messages with no label are told apart by their order, which is to change.
            first, *rest = ({"label": label} | each for each, label in pairs[index:])
            return messages[index:], [*_remainder(first, pair[1], id), *rest]
    raise _missing(id)


def _remainder(message: Message, label: str, id: str) -> list[Message]:
    """An assistant's message may be a thought, a text and calls."""
    if message["role"] != "assistant":
        return []
    thought = "" if id.startswith("rs_") else message.get("reasoning_content")
    text = "" if id.startswith("msg_") else message["content"]
    calls = message.get("tool_calls", [])
    made = items.call_items(label, calls)
    calls = [call for call, item in zip(calls, made, strict=True) if item["id"] != id]
    left = {"reasoning_content": thought, "content": text, "tool_calls": calls}
    return [message | left] if any(left.values()) else []


def _labels(messages: list[Message]) -> Iterable[str]:
    """A message that came by another route has none, and goes by its content."""
    labels: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for message in messages:
        own = message.get("label", "")
        label = base = own if _LABEL.fullmatch(own) else digest(own or message).hex()[:32]
        while label in labels:
            repeats[base] += 1
            label = f"{base}{repeats[base]:x}"
        labels[label] = None
    return labels


def _items_of(message: Message, label: str, owner: str = "") -> Iterator[Item]:
    role, content = message["role"], message["content"]
    if role == "assistant":
        thought, calls = message.get("reasoning_content"), message.get("tool_calls", [])
        if thought:
            yield items.reasoning_item(f"rs_{label}", thought)
        if content or not (thought or calls):
            yield items.message_item(f"msg_{label}", "completed", [items.text_part(content, [])])
        yield from items.call_items(label, calls)
        return
    parts = [
        {"type": "input_text", "text": part["text"]}
        if "text" in part
        else {"type": "input_image", "file_id": items.file_id(part["id"], owner), "detail": "auto"}
        for part in parts_of(message)
    ]
    if role == "tool":
        result = {"id": f"fco_{label}", "call_id": message.get("tool_call_id", "")}
        output = content if isinstance(content, str) else parts
        yield {"type": "function_call_output", **result, "status": "completed", "output": output}
    else:
        yield items.message_item(f"msg_{label}", "completed", parts, role)


def _missing(id: str) -> NotFound:
    return NotFound(f"there is no item {id!r:.80} here; list the items for their ids")
