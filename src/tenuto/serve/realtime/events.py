"""The events that a client may send."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError

from tenuto.serve.http.bodies import Body
from tenuto.serve.http.errors import as_refusal, invalid
from tenuto.serve.realtime.items import NewItem


class Event(Body):
    type: str
    event_id: str | None = Field(None, max_length=512)


class UpdateSession(Event):
    session: dict[str, Any]


class Append(Event):
    audio: str


class CreateItem(Event):
    item: NewItem
    previous_item_id: str | None = None


class AboutItem(Event):
    item_id: str


class Truncate(AboutItem):
    content_index: Literal[0] = 0
    audio_end_ms: int = Field(ge=0, lt=2**53)


class CreateResponse(Event):
    response: dict[str, Any] = Field(default={})


class CancelResponse(Event):
    response_id: str | None = None


@contextmanager
def checking(*place: str) -> Iterator[None]:
    """Refuse what a model rejects as the HTTP routes do, by the field's whole path."""
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        path = [*place, *(str(part)[:80] for part in fault["loc"])]
        refusal = as_refusal(RequestValidationError([fault | {"loc": ("event", *path)}]))
        path += [fault["msg"]] if fault["type"] == "unknown_field" else []
        raise invalid(refusal.detail, ".".join(path)) from None
