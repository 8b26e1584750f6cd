"""What the routes share: the engine, a bounded queue, and one way to take a turn."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any
from urllib.parse import unquote

from starlette.requests import HTTPConnection

from tenuto.engine.aio import AsyncSession, BaseAsyncEngine
from tenuto.engine.sessions.async_stream import AsyncStream
from tenuto.errors import InvalidInput
from tenuto.models.chat.model import ChatModel
from tenuto.models.speech.model import SpeechModel
from tenuto.ops.reply import Reasoning, Reply, Usage
from tenuto.serve.http.bodies import Message, Modelled
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import Refusal, invalid
from tenuto.serve.http.remote_images import RemoteImages, remote_images_in
from tenuto.serve.monitoring.metrics import Metrics
from tenuto.serve.openai.audio_ids import AudioIds
from tenuto.serve.openai.logprobs import LogprobWriter

OnOutput = Callable[[Any], Awaitable[None]]


class Service:
    def __init__(
        self, engine: BaseAsyncEngine, name: str, max_queue: int, images: RemoteImages
    ) -> None:
        self.engine, self.name = engine, name
        self._speech = engine.model if isinstance(engine.model, SpeechModel) else None
        inner = self._speech.chat if self._speech else engine.model
        self._chat = chat = inner if isinstance(inner, ChatModel) else None
        self.is_chat = chat is not None
        self._images = images if chat and chat.sees else None
        self.takes_media = bool(self._images or self._speech) or chat is None
        self.adapters = chat.adapters.names if chat else []
        if name in self.adapters:
            raise InvalidInput(f"{name!r} names both the model and an adapter; rename one")
        if chat:
            # Building it holds the interpreter's lock, which would later stall every stream.
            with suppress(InvalidInput):  # A request that needs it is told why it cannot be built.
                _ = chat.grammars.vocabulary
        self.listens = bool(self._speech and self._speech.listens)
        self.speaks = bool(self._speech and self._speech.speaks)
        self.audio_ids = AudioIds(engine.opened_store(), issues=self.speaks)
        self.metrics = Metrics()
        self._max_queue = max_queue
        self._slots_taken = 0

    def require_chat(self) -> ChatModel:
        if self._chat is None:
            raise invalid(f"{self.name} is not a chat model; take its turns at /v1/sessions")
        return self._chat

    async def find(self, request: HTTPConnection, id: str) -> AsyncSession:
        tenant = context_of(request).tenant
        return await self.engine.session(unquote(id), create=False, tenant=tenant)

    def choose_model(self, body: Modelled) -> str:
        """Take a `model` that is an adapter's name as `adapter`, and give the name to answer as."""
        if body.model in self.adapters:
            if body.adapter not in (None, body.model):
                raise invalid("model and adapter name two adapters; give only one", "adapter")
            body.adapter = body.model
        elif self.adapters and body.model not in (None, self.name):
            # With no adapters there is nothing else that a name could mean.
            names = ", ".join(map(repr, [self.name, *self.adapters]))
            message = f"there is no model {body.model!r:.100}; give one of {names}"
            raise Refusal(404, "model_not_found", message, param="model")
        return body.adapter or self.name

    async def fetch_images(self, context: RequestContext, contents: Iterable[object]) -> None:
        if self._images:
            await self._images.inline(await context.off_loop(remote_images_in, contents))

    async def prepare(
        self, context: RequestContext, arguments: dict[str, Any], *, speak: bool = False
    ) -> dict[str, Any]:
        """A request's arguments as the model takes them. Its messages are changed in place."""
        if speak and not self.speaks:
            raise invalid("this server has no voice; ask for text, or start it with --voice")
        messages = arguments.get("messages") or ()
        if spoken := await context.off_loop(_spoken_answers, messages):
            await asyncio.to_thread(self._put_into_words, spoken, context.tenant)
        contents = (message.get("content") for message in messages)
        await self.fetch_images(context, chain([arguments.get("content")], contents))
        return arguments | {"speak": speak} if self._speech else arguments

    def _put_into_words(self, answers: list[Message], tenant: str) -> None:
        for each in answers:
            audio, each["audio"] = each["audio"], None
            each["content"] = each.get("content") or self.audio_ids.transcript(audio, tenant)

    @contextmanager
    def queue_slots(self, turns: int = 1, *, any_model: bool = False) -> Iterator[None]:
        """Hold places in the queue for a request's turns, all or none."""
        if not any_model:
            self.require_chat()
        if turns > self._max_queue:
            raise invalid(f"{turns} choices are over the queue of {self._max_queue} turns", "n")
        if self._slots_taken + turns > self._max_queue:
            message = f"the queue of {self._max_queue} turns is full; try again shortly"
            raise Refusal(429, "queue_full", message, headers={"Retry-After": "1"})
        self._slots_taken += turns
        try:
            yield
        finally:
            self._slots_taken -= turns

    async def turn(
        self,
        context: RequestContext,
        session: AsyncSession,
        arguments: Mapping[str, Any],
        on_output: OnOutput,
        on_begin: Callable[[AsyncStream], None] = lambda stream: None,
    ) -> Reply:
        """Streams whether or not the client does, so that the metrics are the same either way."""
        tokens, first_text_at, counted = self.metrics.tokens[context.tenant], None, 0
        async with session.stream(**arguments) as stream:
            turns = session.turns
            on_begin(stream)
            async for output in stream.events():
                is_text = isinstance(output, str | Reasoning)
                if is_text and first_text_at is None:
                    first_text_at = self._note_first_text(context)
                elif is_text:
                    # Each later piece is one token or more; the end of the turn makes up the rest.
                    counted += 1
                    tokens.generated_tokens += 1
                await on_output(output)
        reply: Reply = stream.reply
        if session.turns == turns:  # Its idempotency key found the reply, and nothing ran.
            return reply
        usage = reply.usage
        self.count_tokens(context, usage, counted)
        if first_text_at is None:
            self._note_first_text(context)
        elif counted and usage.completion_tokens > 1:
            seconds = time.perf_counter() - first_text_at
            self.metrics.token_rate.observe((usage.completion_tokens - 1) / seconds)
        return reply

    def count_tokens(self, context: RequestContext, usage: Usage, counted: int = 0) -> None:
        """Add a turn to the totals, which have `counted` of its generated tokens already."""
        tokens = self.metrics.tokens[context.tenant]
        tokens.generated_tokens += max(usage.completion_tokens - counted, 0)  # A stop may cut.
        tokens.prompt_tokens += usage.prompt_tokens
        tokens.cached_tokens += usage.cached_tokens
        context.notes |= vars(usage)

    async def answer(
        self,
        context: RequestContext,
        arguments: Mapping[str, Any],
        on_output: OnOutput,
        **settings: Any,
    ) -> Reply:
        """A request that brings all its history is one turn of a temporary session."""
        async with await self.engine.session(tenant=context.tenant, **settings) as session:
            return await self.turn(context, session, arguments, on_output)

    async def tokenize(
        self, context: RequestContext, arguments: dict[str, Any], copy: AsyncSession | None = None
    ) -> list[int]:
        """The prompt of a turn in a new session, or in a temporary `copy`, which this deletes."""
        async with copy or await self.engine.session(tenant=context.tenant) as session:
            with self.queue_slots():
                prepared = await self.prepare(context, arguments)
                prepared.pop("speak", None)
                tokens: list[int] = await session.tokenize(**prepared)
        return tokens

    async def count_thought(self, reply: Reply) -> int:
        """The tokens of its reasoning, as the tokenizer spells that text."""
        if not reply.reasoning:
            return 0
        tokens = await asyncio.to_thread(self.require_chat().tokenizer.encode, reply.reasoning)
        return min(len(tokens), reply.usage.completion_tokens)

    async def logprob_writer(self) -> LogprobWriter:
        grammars = self.require_chat().grammars
        return LogprobWriter(await asyncio.to_thread(lambda: grammars.vocabulary.decode_bytes))

    def _note_first_text(self, context: RequestContext) -> float:
        now = time.perf_counter()
        self.metrics.first_token.observe(now - context.began)
        context.notes.setdefault("first_token", f"{(now - context.began) * 1000:.0f}ms")
        return now


def _spoken_answers(messages: Iterable[Message]) -> list[Message]:
    return [each for each in messages if each.get("role") == "assistant" and each.get("audio")]
