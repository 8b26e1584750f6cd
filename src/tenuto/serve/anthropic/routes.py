"""The routes of Anthropic's Messages API. Each message is a temporary session."""

import json
import secrets
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.models.chat.model import ChatModel
from tenuto.ops.reply import Reasoning, Reply
from tenuto.serve.anthropic.history import Block
from tenuto.serve.anthropic.request import NewMessage, Prompt
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Json
from tenuto.serve.http.events import Emit, EventStream, named_event
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.service import Service

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/messages", tags=["Anthropic"], route_class=JsonRoute)

    @router.post("")
    async def create_message(request: Request, body: NewMessage) -> Response:
        context, head = context_of(request), _begun(service.choose_model(body))
        events = _Events(head)

        async def answer(emit: Emit | None) -> dict[str, Any]:
            async def on_output(output: Any) -> None:
                if emit and isinstance(output, str):
                    await emit(events.piece("text", output))
                elif emit and body.thinks and isinstance(output, Reasoning):
                    await emit(events.piece("thinking", output.text))

            with service.queue_slots():
                arguments = await service.prepare(context, await context.off_loop(body.arguments))
                reply = await service.answer(context, arguments, on_output)
            return head | _finished(service.require_chat(), body, reply)

        async def produce(emit: Emit) -> None:
            await emit(events.ending(await answer(emit if body.max_tokens else None)))

        if body.stream:
            return EventStream(produce, lambda refusal: named_event(refusal.body))
        return Json(await answer(None))

    @router.post("/count_tokens")
    async def count_tokens(request: Request, body: Prompt) -> Response:
        context = context_of(request)
        service.choose_model(body)
        arguments = await context.off_loop(body.arguments)
        return Json({"input_tokens": len(await service.tokenize(context, arguments))})

    return router


def _begun(model: str) -> dict[str, Any]:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


def _finished(chat: ChatModel, body: NewMessage, reply: Reply) -> dict[str, Any]:
    if not body.max_tokens:  # A chat's turn makes one token at least.
        reply = Reply("", [], [], "length", replace(reply.usage, completion_tokens=0))
    said = {"thinking": reply.reasoning if body.thinks else "", "text": reply.text}
    content = [_block(kind, text) for kind, text in said.items() if text]
    for call in reply.tool_calls:
        name, given = call["function"]["name"], json.loads(call["function"]["arguments"])
        content.append({"type": "tool_use", "id": call["id"], "name": name, "input": given})
    stop, usage = _stop_sequence(chat, body.stop_sequences, reply), reply.usage
    reason = "stop_sequence" if stop else _STOP_REASONS[reply.finish_reason]
    if reason == "max_tokens" and usage.completion_tokens < body.max_tokens:
        reason = "model_context_window_exceeded"
    return {
        "content": content,
        "stop_reason": reason,
        "stop_sequence": stop,
        "usage": {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        },
    }


def _stop_sequence(chat: ChatModel, stops: list[str], reply: Reply) -> str | None:
    """The one that the reply's last token completed."""
    if not stops or reply.finish_reason != "stop":
        return None
    tail = reply.token_ids[-4 * max(map(len, stops)) - 1 :]
    before, after = chat.tokenizer.decode(tail[:-1]), chat.tokenizer.decode(tail)
    completed = [stop for stop in stops if after.count(stop) > before.count(stop)]
    return min(completed, key=after.rindex, default=None)


def _block(kind: str, text: str) -> Block:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


class _Events:
    """A streamed message's events, in order. Each method gives the text to send."""

    def __init__(self, head: dict[str, Any]) -> None:
        self._opening = _event("message_start", message=head)
        self._index, self._kind = -1, ""

    def piece(self, kind: str, text: str) -> str:
        before = "" if kind == self._kind else self._start(_block(kind, ""))
        return before + self._delta({"type": f"{kind}_delta", kind: text})

    def ending(self, message: dict[str, Any]) -> str:
        text = ""
        for block in message["content"]:
            if block["type"] == "tool_use":
                text += self._start(block | {"input": {}})
                arguments = json.dumps(block["input"])
                text += self._delta({"type": "input_json_delta", "partial_json": arguments})
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        text += self._stop() + _event("message_delta", delta=delta, usage=message["usage"])
        return text + _event("message_stop")

    def _start(self, block: Block) -> str:
        before = self._stop()
        self._index, self._kind = self._index + 1, block["type"]
        return before + _event("content_block_start", index=self._index, content_block=block)

    def _stop(self) -> str:
        """What ends the open block or, before the first, begins the message."""
        return _event("content_block_stop", index=self._index) if self._kind else self._opening

    def _delta(self, delta: dict[str, str]) -> str:
        return _event("content_block_delta", index=self._index, delta=delta)


def _event(kind: str, **fields: Any) -> str:
    return named_event({"type": kind, **fields})
