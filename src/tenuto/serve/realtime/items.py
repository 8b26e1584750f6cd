"""The items of a conversation, as clients send them and as a chat's messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from tenuto.models.chat.messages import Message
from tenuto.serve.http.bodies import Body, ListOf, hint
from tenuto.serve.http.errors import invalid
from tenuto.serve.openai.responses.items import as_messages
from tenuto.serve.realtime.channel import new_id

MAX_ITEMS = 4096
MAX_PARTS = 128

_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class Part(Body):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: str | None = hint()


class NewItem(Body):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    id: str | None = Field(None, min_length=1, max_length=255)
    role: Literal["system", "user", "assistant"] | None = None
    content: ListOf[Part] | None = Field(None, max_length=MAX_PARTS)
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None
    object: str | None = hint()
    status: str | None = hint()

    def as_item(self) -> "Item":
        fields = {name: getattr(self, name) for name in _NEEDED[self.type]}
        if missing := [name for name, value in fields.items() if value is None]:
            raise invalid(f"an item of the type {self.type} needs {missing[0]}", "item")
        if self.type == "message":
            fields["content"] = [part.model_dump(exclude_none=True) for part in fields["content"]]
        if self.type == "function_call":
            fields["call_id"] = self.call_id or new_id("call")
        return Item({"type": self.type, **fields}, self.id or new_id("item"))


@dataclass(eq=False)
class Item:
    fields: dict[str, Any]
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    is_spoken: bool = False
    words: list[tuple[str, float]] = field(default_factory=list)
    """If so: each word that was sent, and the second at which it ends."""
    seconds: float = 0.0

    @property
    def role(self) -> str | None:
        return self.fields.get("role")

    @property
    def parts(self) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = self.fields.get("content", [])
        return parts

    @property
    def is_question(self) -> bool:
        """A cough is a user's message too, but has no words."""
        return self.role == "user" and any(map(_written, self.parts))

    def heard(self, seconds: float) -> str:
        """The words that are over by then. Clients count whole milliseconds."""
        return "".join(word for word, end in self.words if end < seconds + 0.001)

    def describe(self) -> dict[str, Any]:
        fields = {"id": self.id, "object": "realtime.item", "status": self.status, **self.fields}
        if self.parts:  # A picture would be more than most clients take in one frame.
            fields["content"] = [
                {name: part[name] for name in part if name != "image_url"} for part in self.parts
            ]
        return fields


def messages_of(items: Iterable[Item]) -> list[Message]:
    """A message of which nothing was said or heard is left out."""
    written = []
    for item in items:
        parts = list(filter(None, map(_written, item.parts)))
        if parts or not item.role:
            written.append(item.fields | {"content": parts})
    return as_messages(written)


def _written(part: dict[str, Any]) -> dict[str, Any] | None:
    if part["type"] == "input_image":
        return part
    text = part.get("text") or part.get("transcript")
    return {"type": "input_text", "text": text} if text else None
