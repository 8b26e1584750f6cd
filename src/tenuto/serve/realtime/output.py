"""A response's items, and the events that describe them."""

from typing import Any

from tenuto.ops.reply import Reply, Usage
from tenuto.serve.http.errors import Refusal
from tenuto.serve.realtime.channel import Channel
from tenuto.serve.realtime.conversation import Conversation
from tenuto.serve.realtime.items import Item
from tenuto.serve.realtime.settings import ResponseSettings


class Output:
    def __init__(
        self,
        channel: Channel,
        response_id: str,
        settings: ResponseSettings,
        conversation: Conversation | None,
    ) -> None:
        """Its items join the `conversation`, if there is one."""
        self._channel, self._id = channel, response_id
        self._settings, self._conversation = settings, conversation
        self._kind, self._field = ("audio", "transcript") if settings.speaks else ("text", "text")
        self._events = (
            "response.output_audio_transcript" if settings.speaks else "response.output_text"
        )
        self.message = Item({"type": "message", "role": "assistant", "content": []})
        self.message.is_spoken = settings.speaks
        self.text = ""
        self.items: list[Item] = []

    def items_for(self, text: str, calls: list[dict[str, Any]]) -> list[Item]:
        part = {"type": f"output_{self._kind}", self._field: text}
        called = [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in calls]
        return list(map(Item, [self.message.fields | {"content": [part]}, *called]))

    def begin(self) -> None:
        self._channel.emit("response.created", response=self._describe("in_progress"))

    def add_text(self, piece: str) -> None:
        if not self.items:
            self._add(self.message)
            self._emit_item("added", self.message)
            self._emit_part("response.content_part.added", part=self._part(""))
        self.text += piece
        self._emit_part(f"{self._events}.delta", delta=piece)

    def add_sound(self, encoded: str) -> None:
        self._emit_part("response.output_audio.delta", delta=encoded)

    def settle(self, text: str, calls: list[dict[str, Any]]) -> None:
        """Give the items their last form, and tell no one yet."""
        message, *called = self.items_for(text, calls)
        self.message.fields = message.fields
        for item in called:
            self._add(item)

    def end(self, reply: Reply | None, stopped_by: str, failure: Refusal | None) -> None:
        status, details = "completed", dict[str, Any]()
        if failure:
            status, details = "failed", {"error": failure.body["error"]}
        elif stopped_by:
            status, details = "cancelled", {"reason": stopped_by}
        elif reply and reply.finish_reason == "length":
            status, details = "incomplete", {"reason": "max_output_tokens"}
        for item in self.items:
            if item is self.message:
                self._end_message()
            else:
                self._tell_call(item)
            item.status = "completed" if status == "completed" else "incomplete"
            self._emit_item("done", item)
        outcome = {
            "status_details": {"type": status, **details} if details else None,
            "usage": _usage(reply.usage if reply else Usage(0, 0, 0)),
        }
        self._channel.emit("response.done", response=self._describe(status) | outcome)

    def _add(self, item: Item) -> None:
        item.status = "in_progress"
        self.items.append(item)
        if self._conversation:
            self._conversation.add(item)

    def _end_message(self) -> None:
        text = self.message.parts[0][self._field]
        if self._settings.speaks:
            self._emit_part("response.output_audio.done")
        self._emit_part(f"{self._events}.done", **{self._field: text})
        self._emit_part("response.content_part.done", part=self._part(text))

    def _tell_call(self, item: Item) -> None:
        call, events = item.fields, "response.function_call_arguments"
        self._emit_item("added", item, arguments="")
        place = self._place(item) | {"item_id": item.id, "call_id": call["call_id"]}
        self._channel.emit(f"{events}.delta", **place, delta=call["arguments"])
        self._channel.emit(
            f"{events}.done", **place, name=call["name"], arguments=call["arguments"]
        )

    def _emit_item(self, stage: str, item: Item, **changes: str) -> None:
        described = item.describe() | changes
        self._channel.emit(f"response.output_item.{stage}", **self._place(item), item=described)
        if self._conversation:
            before = self._conversation.before(item)
            self._channel.emit(
                f"conversation.item.{stage}", previous_item_id=before, item=described
            )

    def _emit_part(self, type: str, **fields: Any) -> None:
        place = self._place(self.message) | {"item_id": self.message.id, "content_index": 0}
        self._channel.emit(type, **place, **fields)

    def _place(self, item: Item) -> dict[str, Any]:
        return {"response_id": self._id, "output_index": self.items.index(item)}

    def _part(self, text: str) -> dict[str, str]:
        return {"type": self._kind, self._field: text}

    def _describe(self, status: str) -> dict[str, Any]:
        settings, conversation = self._settings, self._conversation
        format = settings.audio.output.format.model_dump(exclude_none=True)
        return {
            "id": self._id,
            "object": "realtime.response",
            "status": status,
            "output": [item.describe() for item in self.items],
            "conversation_id": conversation.session.id if conversation else None,
            "output_modalities": [self._kind],
            "audio": {"output": {"format": format}},
            "max_output_tokens": settings.max_output_tokens,
            "metadata": settings.metadata,
        }


def _usage(usage: Usage) -> dict[str, Any]:
    """The chat model reads and writes only text."""
    read, written = usage.prompt_tokens, usage.completion_tokens
    cached = {"cached_tokens": usage.cached_tokens}
    return {
        "input_tokens": read,
        "output_tokens": written,
        "total_tokens": read + written,
        "input_token_details": {"text_tokens": read, "audio_tokens": 0, **cached},
        "output_token_details": {"text_tokens": written, "audio_tokens": 0},
    }
