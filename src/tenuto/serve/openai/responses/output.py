"""A reply as a response, and as the events that build one."""

import time
from collections.abc import Mapping
from typing import Any

from tenuto.ops.reply import Reply
from tenuto.serve.http.errors import Refusal
from tenuto.serve.http.events import named_event
from tenuto.serve.openai.responses import items
from tenuto.serve.openai.responses.items import Item, output_id
from tenuto.serve.openai.responses.request import NewResponse

_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
"""The field in which each kind of call has what the model wrote."""


def begun(id: str, body: NewResponse, model: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The response object before it has any output."""
    sampling = {"temperature": 1.0, "top_p": 1.0, **defaults, **body.given()}
    return {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "conversation": None if body.conversation is None else {"id": body.conversation_id},
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling["temperature"],
        "top_p": sampling["top_p"],
        "tools": body.offered_tools,
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": body.text.format},
        "reasoning": {"effort": body.reasoning.effort},
        "truncation": "auto" if body.context_management else body.truncation,
        "store": body.store,
        "metadata": body.metadata or {},
    }


def finished(
    response: dict[str, Any], body: NewResponse, reply: Reply, logprobs: list[Any], thought: int
) -> dict[str, Any]:
    """`thought` is how many of the reply's tokens were reasoning."""
    id, ran_out, usage = response["id"], reply.finish_reason == "length", reply.usage
    status = "incomplete" if ran_out else "completed"
    output = [items.reasoning_item(output_id("rs", id), reply.reasoning)] if reply.reasoning else []
    if reply.text or not reply.tool_calls:
        part = items.text_part(reply.text, logprobs)
        output.append(items.message_item(output_id("msg", id), status, [part]))
    output += map(body.as_offered, items.call_items(items.label_of(id), reply.tool_calls))
    return response | {
        "status": status,
        "output": output,
        "incomplete_details": {"reason": "max_output_tokens"} if ran_out else None,
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
    }


class Events:
    """A streamed response's events, in order. Each method gives the text to send."""

    def __init__(self, response: dict[str, Any]) -> None:
        self._response = response
        self._count = 0
        self._added: list[str] = []
        """The ids of the items that have begun."""
        self._done = 0
        self._thought: list[str] = []

    def thought(self, piece: str) -> str:
        self._thought.append(piece)
        if output_id("msg", self._response["id"]) in self._added:  # The whole comes at the end.
            return ""
        item = items.reasoning_item(output_id("rs", self._response["id"]), "")
        return self._add(item) + self._in_part("reasoning_text.delta", item, delta=piece)

    def text(self, piece: str, logprobs: list[Any]) -> str:
        id = output_id("msg", self._response["id"])
        item = items.message_item(id, "in_progress", [items.text_part("", [])])
        before = ""
        if self._added and id not in self._added:
            before = self._finish(items.reasoning_item(self._added[0], "".join(self._thought)))
        before += self._add(item)
        return before + self._in_part("output_text.delta", item, delta=piece, logprobs=logprobs)

    def ending(self, response: dict[str, Any]) -> str:
        unfinished = [
            each for each in response["output"] if each["id"] not in self._added[: self._done]
        ]
        unfinished.sort(key=lambda each: each["id"] not in self._added)
        events = [self._add(item) + self._finish(item) for item in unfinished]
        return "".join(events) + self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> str:
        # The `error` beside the event's own fields is what makes OpenAI's clients raise.
        fields = {"code": refusal.code, "message": refusal.detail, "param": refusal.param}
        return named_event({"sequence_number": self._count, **fields, **refusal.body})

    def _add(self, item: Item) -> str:
        """Announces an item as empty, unless it has begun."""
        if item["id"] in self._added:
            return ""
        text = ""
        for kind in () if self._added else ("created", "in_progress"):
            text += self._event(kind, response=self._response)
        empty: Item = {"content": []} if "content" in item else {_CALLS[item["type"]]: ""}
        empty = item | empty | {"status": "in_progress"}
        text += self._event("output_item.added", output_index=len(self._added), item=empty)
        self._added.append(item["id"])
        for part in item.get("content", ()):
            blank = items.text_part("", []) if "logprobs" in part else items.reasoning_part("")
            text += self._in_part("content_part.added", item, part=blank)
        return text

    def _finish(self, item: Item) -> str:
        index, text = self._added.index(item["id"]), ""
        for part in item.get("content", ()):
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            text += self._in_part(f"{part['type']}.done", item, **said)
            text += self._in_part("content_part.done", item, part=part)
        if field := _CALLS.get(item["type"]):
            place = {"item_id": item["id"], "output_index": index}
            text += self._event(f"{item['type']}_{field}.delta", **place, delta=item[field])
            text += self._event(f"{item['type']}_{field}.done", **place, **{field: item[field]})
        self._done += 1
        return text + self._event("output_item.done", output_index=index, item=item)

    def _in_part(self, kind: str, item: Item, /, **fields: Any) -> str:
        index = self._added.index(item["id"])
        return self._event(kind, item_id=item["id"], output_index=index, content_index=0, **fields)

    def _event(self, kind: str, /, **fields: Any) -> str:
        data = {"type": f"response.{kind}", "sequence_number": self._count, **fields}
        self._count += 1
        return named_event(data)
