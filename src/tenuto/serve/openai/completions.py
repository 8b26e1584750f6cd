"""OpenAI's chat completions. Each choice is a temporary session; they meet in the prefix cache."""

import asyncio
import secrets
import time
from typing import Any, Literal, cast

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.media.audio import Audio
from tenuto.models.speech.reply import SpokenReply
from tenuto.ops.reply import Piece, Reply
from tenuto.serve.http.bodies import ListOf, Message, OpenAIBody, Sampling, Tool, example
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import Json, invalid, to_json
from tenuto.serve.http.events import DONE, Emit, EventStream, event
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai.audio import AudioOptions
from tenuto.serve.openai.logprobs import LogprobWriter
from tenuto.serve.service import Service

MAX_CHOICES = 128


class NewCompletion(OpenAIBody):
    model_config = example(messages=[{"role": "user", "content": "Name a river."}], max_tokens=32)

    messages: ListOf[Message] = Field(min_length=1)
    tools: ListOf[Tool] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    response_format: dict[str, Any] | None = None
    store: Literal[False] = False
    modalities: ListOf[Literal["text", "audio"]] = Field(["text"])
    audio: AudioOptions | None = None
    reasoning_effort: Literal["none"] = "none"
    verbosity: Literal["medium"] = "medium"

    @property
    def speech(self) -> AudioOptions | None:
        return self.audio if "audio" in self.modalities else None

    def arguments(self) -> dict[str, Any]:
        if self.speech:
            self.speech.check(stream=self.stream)
        elif "audio" in self.modalities:
            raise invalid('modalities needs audio too, such as {"format": "wav"}', "audio")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.given(Sampling) | {
            "messages": self.messages,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "top_logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.response_format,
        }


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["OpenAI"], route_class=JsonRoute)

    @router.post("/v1/chat/completions")
    async def create_chat_completion(request: Request, body: NewCompletion) -> Response:
        completion = _Completion(service, context_of(request), body)
        return EventStream(completion.stream) if body.stream else await completion.whole()

    return router


class _Completion:
    def __init__(self, service: Service, context: RequestContext, body: NewCompletion) -> None:
        self._service, self._context, self._body = service, context, body
        self._logprobs: LogprobWriter | None = None
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": service.choose_model(body),
        }

    async def whole(self) -> Response:
        replies = await self._all_choices(None)
        # Encoding holds the interpreter's lock, so the choices take turns with other streams.
        choices = [to_json(await self._described(*each)) for each in enumerate(replies)]
        rest = to_json(self._head | {"usage": _usage(replies)})
        return Response(
            f'{rest[:-1]},"choices":[{",".join(choices)}]}}', media_type=Json.media_type
        )

    async def _described(self, index: int, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": reply.tool_calls}
        if (speech := self._body.speech) and isinstance(reply, SpokenReply) and reply.audio:
            audio = {"transcript": reply.text, "data": await speech.encode(reply.audio)}
            message |= {"content": None, "audio": self._reference_to(reply) | audio}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs and {"content": await self._logprobs.of_reply(reply)},
            "finish_reason": reply.finish_reason,
        }

    def _reference_to(self, reply: Reply) -> dict[str, Any]:
        return self._service.audio_ids.reference_to(reply.text, self._context.tenant)

    async def stream(self, emit: Emit) -> None:
        usage = _usage(await self._all_choices(emit))
        last = event(self._head | {"choices": [], "usage": usage})
        await emit(last + DONE if self._body.stream_options.include_usage else DONE)

    async def _all_choices(self, emit: Emit | None) -> list[Reply]:
        service, body = self._service, self._body
        with service.queue_slots(body.n):
            arguments = await service.prepare(
                self._context, body.arguments(), speak=bool(body.speech)
            )
            if body.logprobs:
                self._logprobs = await service.logprob_writer()
            try:
                async with asyncio.TaskGroup() as group:
                    choices = (self._choice(index, arguments, emit) for index in range(body.n))
                    tasks = list(map(group.create_task, choices))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _choice(self, index: int, arguments: dict[str, Any], emit: Emit | None) -> Reply:
        service, context, speech = self._service, self._context, self._body.speech
        chunks = _Chunks(self._head, index, self._logprobs, spoken=bool(speech))
        if self._body.seed is not None:
            arguments = arguments | {"seed": self._body.seed + index}

        async def on_output(output: Any) -> None:
            if emit and isinstance(output, str):
                await emit(chunks.text(output))
            elif emit and speech and isinstance(output, Audio):
                await emit(chunks.audio(data=await speech.encode(output)))

        async with await service.engine.session(tenant=context.tenant) as session:
            reply = await service.turn(context, session, arguments, on_output)
            if emit:
                await emit(await chunks.ending(reply, self._reference_to(reply) if speech else {}))
        return reply


class _Chunks:
    """One choice's events. All that does not change is encoded once."""

    def __init__(
        self, head: dict[str, Any], index: int, logprobs: LogprobWriter | None, *, spoken: bool
    ) -> None:
        self._start = f'data: {to_json(head)[:-1]},"choices":[{{"index":{index},"delta":'
        self._logprobs = logprobs
        self._tokens_sent = 0
        self._spoken = spoken
        empty = '"audio":{"transcript":"","data":""}' if spoken else '"content":""'
        self._opening = self._chunk(f'{{"role":"assistant",{empty}}}')

    def text(self, piece: str) -> str:
        scores = None
        if self._logprobs:
            scores = self._logprobs.of_tokens(cast(Piece, piece).tokens)
            self._tokens_sent += len(scores)
        if self._spoken:
            return self.audio(scores, transcript=piece)
        return self._take_opening() + self._chunk(f'{{"content":{to_json(piece)}}}', scores)

    def audio(self, scores: list[Any] | None = None, **fields: Any) -> str:
        return self._take_opening() + self._chunk(to_json({"audio": fields}), scores)

    async def ending(self, reply: Reply, audio_reference: dict[str, Any]) -> str:
        calls = [{"index": index, **call} for index, call in enumerate(reply.tool_calls)]
        scores = await self._logprobs.of_reply(reply, self._tokens_sent) if self._logprobs else None
        return (
            (self.audio(**audio_reference) if self._spoken else self._take_opening())
            + "".join(self._chunk(to_json({"tool_calls": [call]})) for call in calls)
            + self._chunk("{}", scores, f'"{reply.finish_reason}"')
        )

    def _take_opening(self) -> str:
        """The chunk that gives the role goes before the first of any kind."""
        opening, self._opening = self._opening, ""
        return opening

    def _chunk(self, delta: str, scores: list[Any] | None = None, finish: str = "null") -> str:
        logprobs = to_json({"content": scores}) if scores else "null"
        return f'{self._start}{delta},"logprobs":{logprobs},"finish_reason":{finish}}}]}}\n\n'


def _usage(replies: list[Reply]) -> dict[str, Any]:
    """The prompt counts once, and as cached only as far as no choice had to compute it."""
    prompt = replies[0].usage.prompt_tokens
    completion = sum(reply.usage.completion_tokens for reply in replies)
    cached = min(reply.usage.cached_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
