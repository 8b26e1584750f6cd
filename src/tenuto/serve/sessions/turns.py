"""The routes that add to a chat: a turn with a reply, and frames with none."""

from typing import Any

import webencodings
from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.media.audio import Audio
from tenuto.models.speech.reply import SpokenReply, Transcript
from tenuto.ops.reply import Reasoning, Reply
from tenuto.serve.http.bodies import (
    FILE,
    Body,
    ListOf,
    Message,
    Part,
    Sampling,
    Templating,
    Tool,
    example,
)
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Json, invalid
from tenuto.serve.http.events import DONE, Emit, EventStream, event
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai.audio import AudioOptions
from tenuto.serve.service import Service
from tenuto.serve.sessions.lifecycle import describe
from tenuto.serve.sessions.values import checked
from tenuto.serve.sessions.verbs import Key


class TurnOptions(Sampling, Templating):
    max_tokens: int | None = None
    top_logprobs: int | None = None
    tools: ListOf[Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    instructions: str | None = None
    prediction: str | dict[str, Any] | None = None
    truncate_to: int | None = None
    label: str | None = None


class NewTurn(TurnOptions):
    model_config = example(content="Name a river.", max_tokens=32)

    content: str | ListOf[str | Part] | ListOf[int] | None = None
    messages: ListOf[Message] | None = Field(None, description="Such as tool results")
    stream: bool = False
    audio: AudioOptions | None = Field(None, description="Asks for the answer spoken too")
    options: TurnOptions | None = Field(None, description="Options may stand here or beside it")

    def arguments(self) -> dict[str, Any]:
        given = self.given(TurnOptions)
        for name, value in (self.options.given() if self.options else {}).items():
            if given.setdefault(name, value) != value:
                raise invalid(f"{name} differs from options.{name}; give only one of them", name)
        if self.audio:
            self.audio.check(stream=self.stream)
        return given | {"content": self.content, "messages": self.messages}

    async def event_of(self, output: str | Reasoning | Transcript | Audio) -> str:
        if isinstance(output, str):
            return event({"delta": output})
        if isinstance(output, Reasoning):
            return event({"reasoning": output.text})
        if isinstance(output, Transcript):
            return event({"transcript": output.text})
        assert self.audio
        return event({"audio": await self.audio.encode(output)})

    async def fields_of(self, reply: Reply) -> dict[str, Any]:
        if not isinstance(reply, SpokenReply):
            return vars(reply)
        fields = vars(reply) | {"audio": None}
        if self.audio and reply.audio and not self.stream:  # A stream has sent it already.
            fields["audio"] = await self.audio.encode(reply.audio)
        return fields


class Frames(Body):
    content: ListOf[Part] = Field(min_length=1)


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/sessions/{id}", tags=["sessions"], route_class=JsonRoute)

    @router.post("/turns")
    async def take_turn(request: Request, id: str, body: NewTurn, key: Key = None) -> Response:
        """Streamed: `{"reasoning"}` and `{"delta"}` events, then `{"reply"}`, then `[DONE]`."""
        context, session = context_of(request), await service.find(request, id)
        given = body.arguments() | {"idempotency_key": key}

        async def answer(emit: Emit | None) -> dict[str, Any]:
            async def on_output(output: Any) -> None:
                if emit:
                    await emit(await body.event_of(output))

            with service.queue_slots():
                arguments = await service.prepare(context, given, speak=bool(body.audio))
                reply = await service.turn(context, session, arguments, on_output)
                return await body.fields_of(reply)

        async def produce(emit: Emit) -> None:
            await emit(event({"reply": await answer(emit)}) + DONE)

        return EventStream(produce) if body.stream else Json(await answer(None))

    either = {"application/json": {"schema": Frames.model_json_schema()}, **FILE}

    @router.post("/observe", openapi_extra={"requestBody": {"content": either}})
    async def observe(
        request: Request, id: str, key: Key = None, cache_salt: str | None = None
    ) -> Response:
        """Add images as one turn with no reply. The body is image parts, or an image or video."""
        session, media = await service.find(request, id), await _frames_or_file(request)
        with service.queue_slots():
            await service.fetch_images(context_of(request), [media])
            usage = await session.observe(media, idempotency_key=key, cache_salt=cache_salt)
        context_of(request).notes |= vars(usage)
        return Json(describe(session.info) | {"usage": vars(usage)})

    return router


async def _frames_or_file(request: Request) -> list[dict[str, Any]] | bytes:
    """Told apart by their first character, since `curl` gives both the same Content-Type."""
    body = await request.body()
    start = webencodings.decode(body[:256], "utf-8")[0].lstrip()
    if start and not start.startswith(("{", "[")):
        return body
    return checked(await request.json(), Frames).content
