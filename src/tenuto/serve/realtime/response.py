"""One response: a turn of a session, told as events, that can be cut to what was heard."""

import asyncio
import base64
import math
import time
from bisect import bisect_right
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tenuto.engine.aio import AsyncSession
from tenuto.engine.sessions.async_stream import AsyncStream
from tenuto.errors import Conflict, ContextOverflow
from tenuto.media.audio import RAW_BYTES_A_SECOND, Audio
from tenuto.models.chat.messages import Message
from tenuto.ops.reply import Reply
from tenuto.serve.http.context import RequestContext
from tenuto.serve.http.errors import as_refusal
from tenuto.serve.realtime.channel import Channel, new_id
from tenuto.serve.realtime.conversation import Conversation
from tenuto.serve.realtime.items import Item, messages_of
from tenuto.serve.realtime.output import Output
from tenuto.serve.realtime.settings import ResponseSettings
from tenuto.serve.service import Service

DELTAS_A_SECOND = 2


class Response:
    def __init__(
        self,
        service: Service,
        tenant: str,
        channel: Channel,
        conversation: Conversation,
        settings: ResponseSettings,
        own_input: list[Item] | None,
    ) -> None:
        self.id, self.joins_conversation = new_id("resp"), settings.conversation == "auto"
        self.is_active, self.stopped_by = True, ""
        self._service, self._channel, self._conversation = service, channel, conversation
        self._settings, self._own_input = settings, own_input
        self._context = RequestContext(tenant)
        joined = conversation if self.joins_conversation else None
        self.output = Output(channel, self.id, settings, joined)
        self._stream: AsyncStream | None = None
        self._lengths: list[int] = []
        """How long the text was after each of the stream's outputs."""
        self._kept: str | None = None
        self._played_at = 0.0
        """When a client that plays each sound as it comes will have played them all."""

    def start(self, save: Callable[[], Awaitable[None]]) -> None:
        """`save` is awaited once the items are final, and before the client hears of that."""
        self.output.begin()
        self.task = asyncio.create_task(self._run(save))

    @property
    def played_seconds(self) -> float:
        """How much of the sound the client can have played by now."""
        return self.output.message.seconds - max(self._played_at - time.monotonic(), 0)

    async def stop(self, reason: str, heard_seconds: float = math.inf) -> None:
        """End it, and keep only the words that were sent and are over by then."""
        if self._kept is None:
            message, speaks = self.output.message, self._settings.speaks
            self.stopped_by = reason
            self._kept = message.heard(heard_seconds) if speaks else self.output.text
            if self._stream:
                with suppress(Conflict):  # It had just ended. The items decide what stays.
                    await self._stream.stop(at=bisect_right(self._lengths, len(self._kept)))
        await asyncio.wait([self.task])

    async def _run(self, save: Callable[[], Awaitable[None]]) -> None:
        reply, failure = None, None
        try:
            with self._service.queue_slots():
                reply = await self._answer()
        except Exception as error:
            if not (self.stopped_by and isinstance(error, Conflict)):
                failure = as_refusal(error)
        if self._kept is None:
            is_cut = failure and self._settings.speaks
            self._kept = self.output.message.heard(math.inf) if is_cut else self.output.text
        self.output.settle(self._kept, [] if self.stopped_by or not reply else reply.tool_calls)
        if self.joins_conversation:
            await save()
        self.is_active = False
        self.output.end(reply, self.stopped_by, failure)

    async def _answer(self) -> Reply:
        conversation = self._conversation
        if self._own_input is not None:
            async with await self._service.engine.session(tenant=self._context.tenant) as session:
                return await self._turn(session, messages_of(self._own_input))
        if not self.joins_conversation:
            messages = conversation.messages()
            async with await conversation.start.fork() as session:
                return await self._turn(session, messages)
        dropped: set[Item] = set()
        may_drop = self._settings.truncation == "auto"
        if may_drop and conversation.is_full(self._service.require_chat().max_context):
            dropped.update(conversation.older_half(without=dropped))
        while True:
            try:
                reply = await self._continue(conversation.messages(without=dropped))
                break
            except ContextOverflow:
                older = conversation.older_half(without=dropped)
                if not (older and may_drop):
                    raise
                dropped.update(older)
        for item in [each for each in conversation.items if each in dropped]:
            conversation.remove(item)
            self._channel.emit("conversation.item.deleted", item_id=item.id)
        conversation.tokens = reply.usage.prompt_tokens + reply.usage.completion_tokens
        return reply

    async def _continue(self, wanted: list[Message]) -> Reply:
        conversation = self._conversation
        new = await conversation.catch_up(wanted, self._settings.prompt_options())
        reply = await self._turn(conversation.session, new)
        said = messages_of(self.output.items_for(reply.text, reply.tool_calls))
        conversation.took_turn([*new, *(said or [{"role": "assistant", "content": ""}])])
        return reply

    async def _turn(self, session: AsyncSession, messages: list[Message]) -> Reply:
        given = self._settings.arguments() | {"messages": messages}
        arguments = await self._service.prepare(self._context, given, speak=self._settings.speaks)
        return await self._service.turn(self._context, session, arguments, self._tell, self._begin)

    def _begin(self, stream: AsyncStream) -> None:
        if self.stopped_by:
            raise Conflict("the response was stopped before its turn began")
        self._stream = stream

    async def _tell(self, piece: object) -> None:
        """A thought is neither shown nor spoken."""
        if isinstance(piece, str):
            self.output.add_text(piece)
        self._lengths.append(len(self.output.text))
        if isinstance(piece, Audio):
            await self._play(piece)
        await self._channel.room()

    async def _play(self, audio: Audio) -> None:
        format, message = self._settings.audio.output.format.name, self.output.message
        data = await asyncio.to_thread(audio.encode, format)
        if self.stopped_by:
            return
        size = RAW_BYTES_A_SECOND[format] // DELTAS_A_SECOND
        seconds = len(data) / RAW_BYTES_A_SECOND[format]
        for start in range(0, len(data), size):
            self.output.add_sound(base64.b64encode(data[start : start + size]).decode())
        message.words += [(word, message.seconds + min(end, seconds)) for word, end in audio.words]
        message.seconds += seconds
        self._played_at = max(self._played_at, time.monotonic()) + seconds
