"""OpenAI's chat completions. Each choice is a temporary session; they meet in the prefix cache."""

from typing import Any, Literal, cast

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.media.audio import Audio
from tenuto.models.speech.reply import SpokenReply
from tenuto.ops.reply import Piece, Reasoning, Reply
from tenuto.serve.http.bodies import ListOf, Message, example, hint
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import invalid, to_json
from tenuto.serve.http.events import Emit, EventStream
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai import choices
from tenuto.serve.openai.audio import AudioOptions
from tenuto.serve.openai.bodies import ChatBody, Prompted
from tenuto.serve.openai.logprobs import LogprobWriter
from tenuto.serve.service import Service

_GOES_ON = '"finish_reason":null'


class NewCompletion(Prompted, ChatBody):
    model_config = example(messages=[{"role": "user", "content": "Name a river."}], max_tokens=32)

    messages: ListOf[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, description="-1 means no limit")
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=choices.MAX_CHOICES)
    logprobs: bool = False
    response_format: dict[str, Any] | None = None
    modalities: ListOf[Literal["text", "audio"]] = Field(["text"])
    audio: AudioOptions | None = None
    store: bool | None = hint()
    verbosity: str | None = hint()
    prediction: dict[str, Any] | None = Field(None, description="Text that the reply may repeat")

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
        self.check_ending()
        limit = self.max_completion_tokens or self.max_tokens
        return self.chat_options(self.tools, self.tool_choice) | {
            "messages": self.messages,
            "max_tokens": None if limit == -1 else limit,
            "top_logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "response_format": self.response_format,
            "prediction": self.prediction,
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
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = choices.new_head("chatcmpl", kind, service.choose_model(body))
        self._unopened: list[_Chunks] = []

    async def whole(self) -> Response:
        replies = await self._all_choices(None)
        encoded = [to_json(await self._described(*each)) for each in enumerate(replies)]
        return choices.whole_answer(self._head, encoded, await self._usage(replies))

    async def _usage(self, replies: list[Reply]) -> dict[str, Any]:
        thoughts = [await self._service.count_thought(reply) for reply in replies]
        details = {"reasoning_tokens": sum(thoughts)}
        if self._body.prediction:
            details["accepted_prediction_tokens"] = sum(each.accepted_drafts for each in replies)
            details["rejected_prediction_tokens"] = sum(each.rejected_drafts for each in replies)
        return choices.usage_of(replies, self._body.n) | {"completion_tokens_details": details}

    async def _described(self, index: int, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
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
            **_losses(reply),
        }

    def _reference_to(self, reply: Reply) -> dict[str, Any]:
        return self._service.audio_ids.reference_to(reply.text, self._context.tenant)

    async def stream(self, emit: Emit) -> None:
        async def emit_after_openings(text: str) -> None:
            """The SDK's helper needs the choices to open in order, whichever speaks first."""
            unopened, self._unopened = self._unopened, []
            await emit("".join(each.opening for each in unopened) + text)

        usage = await self._usage(await self._all_choices(emit_after_openings))
        await emit(choices.last_events(self._head, self._body, usage))

    async def _all_choices(self, emit: Emit | None) -> list[Reply]:
        service, body = self._service, self._body
        with service.queue_slots(body.n):
            arguments = await service.prepare(
                self._context, body.arguments(), speak=bool(body.speech)
            )
            if body.logprobs:
                self._logprobs = await service.logprob_writer()
            spoken = bool(body.speech)
            self._unopened = [
                _Chunks(self._head, index, self._logprobs, spoken=spoken) for index in range(body.n)
            ]
            return await choices.together(
                self._choice(chunks, choices.of_choice(arguments, index), emit)
                for index, chunks in enumerate(self._unopened)
            )

    async def _choice(
        self, chunks: "_Chunks", arguments: dict[str, Any], emit: Emit | None
    ) -> Reply:
        service, context, speech = self._service, self._context, self._body.speech

        async def on_output(output: Any) -> None:
            if emit and isinstance(output, str):
                await emit(chunks.text(output))
            elif emit and isinstance(output, Reasoning):
                await emit(chunks.thought(output.text))
            elif emit and speech and isinstance(output, Audio):
                await emit(chunks.audio(data=await speech.encode(output)))

        reply = await service.answer(context, arguments, on_output)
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
        self.opening = self._chunk(f'{{"role":"assistant",{empty}}}')

    def text(self, piece: str) -> str:
        scores = None
        if self._logprobs:
            scores = self._logprobs.of_tokens(cast(Piece, piece).tokens)
            self._tokens_sent += len(scores)
        if self._spoken:
            return self.audio(scores, transcript=piece)
        return self._chunk(f'{{"content":{to_json(piece)}}}', scores)

    def thought(self, piece: str) -> str:
        return self._chunk(f'{{"reasoning_content":{to_json(piece)}}}')

    def audio(self, scores: list[Any] | None = None, **fields: Any) -> str:
        return self._chunk(to_json({"audio": fields}), scores)

    async def ending(self, reply: Reply, audio_reference: dict[str, Any]) -> str:
        calls = [{"index": index, **call} for index, call in enumerate(reply.tool_calls)]
        scores = await self._logprobs.of_reply(reply, self._tokens_sent) if self._logprobs else None
        finish = to_json({"finish_reason": reply.finish_reason, **_losses(reply)})[1:-1]
        return (
            (self.audio(**audio_reference) if self._spoken else "")
            + "".join(self._chunk(to_json({"tool_calls": [call]})) for call in calls)
            + self._chunk("{}", scores, finish)
        )

    def _chunk(self, delta: str, scores: list[Any] | None = None, finish: str = _GOES_ON) -> str:
        logprobs = to_json({"content": scores}) if scores else "null"
        return f'{self._start}{delta},"logprobs":{logprobs},{finish}}}]}}\n\n'


def _losses(reply: Reply) -> dict[str, float]:
    lost = isinstance(reply, SpokenReply) and reply.lost_seconds
    return {"lost_seconds": lost} if lost else {}
