"""Anthropic's messages and their blocks, as a chat's messages."""

from collections.abc import Iterator
from typing import Any

from tenuto.models.chat.messages import Message, tool_call
from tenuto.serve.http.errors import invalid

Block = dict[str, Any]

_BILLING = "x-anthropic-billing-header:"


def as_messages(system: str | list[Block] | None, given: list[Block]) -> list[Message]:
    if isinstance(system, list):
        # Claude Code opens with a block for Anthropic's servers. It differs from chat to chat,
        # so in the prompt it would keep them from sharing the thousands of tokens after it.
        system = [block for block in system if not str(block.get("text")).startswith(_BILLING)]
    messages = [{"role": "system", "content": system}] if system else []
    asked = max((at for at, each in enumerate(given) if each.get("role") == "user"), default=0)
    for index, message in enumerate(given):
        if index > asked or message.get("clear_at") != "next_user_message":
            messages += _messages(message)
    return messages


def tool_changes(given: list[Block]) -> Iterator[tuple[object, bool]]:
    """Each tool that the messages name, in order, and whether they add it or withdraw it."""
    for block in (block for message in given for block in _blocks(message)):
        for each in (block, *_blocks(block)):
            match each:
                case {"type": "tool_reference", "tool_name": name}:
                    yield name, True
                case {"type": "tool_addition" | "tool_removal" as kind, "tool": {"name": name}}:
                    yield name, kind == "tool_addition"


def forget_thoughts(messages: list[Message], kept_turns: int) -> None:
    """A turn is all that the assistant does between two questions."""
    turns, is_counted = 0, False
    for message in reversed(messages):
        is_counted &= message["role"] != "user"
        if message.get("reasoning_content"):
            turns, is_counted = turns + (not is_counted), True
            if turns > kept_turns:
                del message["reasoning_content"]


def _blocks(holder: object) -> list[Any]:
    content = holder.get("content") if isinstance(holder, dict) else None
    return content if isinstance(content, list) else []


def _messages(given: Block) -> Iterator[Message]:
    """Each tool's result is a message of its own, before the rest."""
    role = given.get("role")
    content = given.get("content", [] if role == "system" else None)  # It may only set an effort.
    if not isinstance(content, list):
        yield {"role": role, "content": content}
        return
    parts, thoughts, calls, results = list[object](), [], [], 0
    for block in content:
        match block:
            case {"type": "tool_result", "tool_use_id": id}:
                results += 1
                yield {"role": "tool", "tool_call_id": id, "content": _result(block)}
            case {"type": "tool_use", "id": id, "name": name, "input": arguments}:
                calls.append(tool_call(id, name, arguments))
            case {"type": "thinking", "thinking": thought}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_addition" | "tool_removal", "tool": {"type": "tool_reference"}}:
                pass
            case _:
                parts += _parts(block)
    if parts or calls or not (results or role == "system"):
        thought = thoughts or None
        yield {"role": role, "content": parts, "tool_calls": calls, "reasoning_content": thought}


def _result(block: Block) -> list[object]:
    parts = _parts(block.get("content") or [])
    return ["Error:", *parts] if block.get("is_error") else parts


def _parts(block: object) -> list[object]:
    """What this does not know, the model refuses by its type."""
    match block:
        case list(blocks):
            return [part for each in blocks for part in _parts(each)]
        case {"citations": {"enabled": True}}:
            raise invalid("this server gives no citations; leave citations out", "messages")
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [{"type": "image_url", "image_url": {"url": f"data:;base64,{data}"}}]
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return [{"type": "image_url", "image_url": {"url": url}}]
        case {
            "type": "document",
            "source": {"type": "text", "data": body} | {"content": body},
            **rest,
        }:
            return _parts([*filter(None, map(rest.get, ("title", "context"))), body])
        case {"type": "search_result", "title": title, "source": source, "content": body}:
            return _parts([title, source, body])
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [f"You can now call {name}."]
    return [block]
