"""What the routes share: the engine, a bounded queue, and one way to take a turn."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from starlette.requests import HTTPConnection

from tenuto.engine.aio import AsyncSession, BaseAsyncEngine
from tenuto.models.chat.conversation import Conversation
from tenuto.ops.reply import Reply, Scored
from tenuto.serve.failures import Refusal, invalid
from tenuto.serve.gate import Visit
from tenuto.serve.metrics import Metrics

OnPiece = Callable[[Any], Awaitable[None]]


def visit_of(connection: HTTPConnection) -> Visit:
    visit: Visit = connection.scope["tenuto.visit"]
    return visit


class Service:
    def __init__(self, engine: BaseAsyncEngine, name: str, max_queue: int) -> None:
        self.engine, self.name = engine, name
        self.is_chat = isinstance(engine.model, Conversation)
        self.metrics = Metrics()
        self._max_queue = max_queue
        self._seated = 0

    @contextmanager
    def seats(self, turns: int = 1) -> Iterator[None]:
        """Hold places in the queue for a request's turns, all or none."""
        if not self.is_chat:
            raise invalid(f"{self.name} is not a chat model; a robot policy takes a WebSocket")
        if turns > self._max_queue:
            raise invalid(f"n is over this server's queue of {self._max_queue} turns", "n")
        if self._seated + turns > self._max_queue:
            message = f"the queue of {self._max_queue} turns is full; try again shortly"
            raise Refusal(429, "queue_full", message, headers={"Retry-After": "1"})
        self._seated += turns
        try:
            yield
        finally:
            self._seated -= turns

    async def turn(
        self,
        visit: Visit,
        session: AsyncSession,
        arguments: Mapping[str, Any],
        on_piece: OnPiece | None = None,
    ) -> Reply:
        """Streams whether or not the client does, so that the metrics are the same either way."""
        metrics, first, counted = self.metrics, None, 0
        async with session.stream(**arguments) as stream:
            turns = session.turns
            async for piece in stream:
                # Each later piece is one token or more; the end of the turn makes up the rest.
                if first:
                    counted += 1
                    metrics.generated_tokens += 1
                first = first or self._note_first_text(visit)
                if on_piece:
                    await on_piece(piece)
        reply: Reply = stream.reply
        if session.turns == turns:  # Its idempotency key found the reply, and nothing ran.
            return reply
        usage = reply.usage
        metrics.generated_tokens += usage.completion_tokens - counted
        metrics.prompt_tokens += usage.prompt_tokens
        metrics.cached_tokens += usage.cached_tokens
        if first is None:
            self._note_first_text(visit)
        elif counted:
            seconds = time.perf_counter() - first
            metrics.token_rate.observe((usage.completion_tokens - 1) / seconds)
        visit.notes |= vars(usage)
        return reply

    async def logprob_writer(self) -> "LogprobWriter":
        grammars = cast(Conversation, self.engine.model).grammars
        return LogprobWriter(await asyncio.to_thread(lambda: grammars.vocabulary.decode_bytes))

    def _note_first_text(self, visit: Visit) -> float:
        now = time.perf_counter()
        self.metrics.first_token.observe(now - visit.began)
        visit.notes.setdefault("first_token", f"{(now - visit.began) * 1000:.0f}ms")
        return now


class LogprobWriter:
    """Logprobs in OpenAI's shape, which spells out each token."""

    def __init__(self, bytes_of: Callable[[list[int]], bytes]) -> None:
        self._bytes_of = bytes_of

    def of_tokens(self, tokens: Iterable[Scored]) -> list[dict[str, Any]]:
        return [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in top]}
            for token, logprob, top in tokens
        ]

    def of_reply(self, reply: Reply, start: int = 0) -> list[dict[str, Any]]:
        tokens = map(Scored, reply.token_ids, reply.logprobs, reply.top_logprobs)
        return self.of_tokens(list(tokens)[start:])

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelt = self._bytes_of([token])
        return {"token": spelt.decode(errors="replace"), "logprob": logprob, "bytes": list(spelt)}
