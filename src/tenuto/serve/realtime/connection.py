"""One client: its events, handled in the order that they came."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from tenuto.media.audio import Audio
from tenuto.models.speech.microphone import Event, SpeechStarted, SpeechStopped
from tenuto.serve.http.bodies import Modelled
from tenuto.serve.http.context import RequestContext
from tenuto.serve.http.errors import Refusal, as_refusal, invalid
from tenuto.serve.http.json_body import parse
from tenuto.serve.realtime import events
from tenuto.serve.realtime.channel import Channel, new_id
from tenuto.serve.realtime.conversation import Conversation
from tenuto.serve.realtime.events import checking
from tenuto.serve.realtime.intake import Intake
from tenuto.serve.realtime.items import Item, NewItem
from tenuto.serve.realtime.microphone import Microphone
from tenuto.serve.realtime.response import Response
from tenuto.serve.realtime.settings import ResponseSettings, Settings
from tenuto.serve.service import Service

LEAST_SECONDS, MOST_SECONDS = 0.05, 5
"""How much sound waits for more: with no event behind it, and with some. Waking the engine for
each 20 ms would cost more than the detector does."""
_APPEND = "input_audio_buffer.append"
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Connection:
    def __init__(
        self,
        service: Service,
        context: RequestContext,
        channel: Channel,
        conversation: Conversation,
        settings: Settings,
        *,
        is_kept: bool,
    ) -> None:
        """A session that `is_kept` outlives the connection, and others can read it meanwhile."""
        self._service, self._context, self._channel = service, context, channel
        self._conversation, self._settings, self._is_kept = conversation, settings, is_kept
        self._microphone = Microphone(service.engine, context.tenant)
        self._intake = Intake(service, context)
        self._responses: list[Response] = []
        self._latest: Response | None = None
        """Of those that join the conversation. Only it can be active."""
        self._utterance_id = new_id("item")
        self._handlers: dict[str, tuple[type[events.Event], Callable[[Any], Awaitable[None]]]] = {
            "session.update": (events.UpdateSession, self._update),
            _APPEND: (events.Append, self._append),
            "input_audio_buffer.commit": (events.Event, self._commit),
            "input_audio_buffer.clear": (events.Event, self._clear),
            "conversation.item.create": (events.CreateItem, self._create),
            "conversation.item.retrieve": (events.AboutItem, self._retrieve),
            "conversation.item.delete": (events.AboutItem, self._delete),
            "conversation.item.truncate": (events.Truncate, self._truncate),
            "response.create": (events.CreateResponse, self._create_response),
            "response.cancel": (events.CancelResponse, self._cancel),
        }

    async def run(self) -> None:
        self._emit_settings("session.created")
        handling = asyncio.create_task(self._handle_all())
        try:
            await self._channel.run()
            if self._is_kept:  # The last events may say what was heard.
                played = self._active.played_seconds if self._active else math.inf
                await handling
                if self._active:
                    await self._active.stop("client_cancelled", played)
                await self._save()
        finally:
            tasks = [handling, *(response.task for response in self._responses)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._microphone.close()

    @property
    def _active(self) -> Response | None:
        return self._latest if self._latest and self._latest.is_active else None

    async def _handle_all(self) -> None:
        while (frame := await self._channel.receive()) is not None:
            await self._handle(frame)
            enough = MOST_SECONDS if self._channel.has_more else LEAST_SECONDS
            if self._microphone.waiting_seconds(self._settings.audio.input) >= enough:
                await self._hear()
            await self._channel.room()
            await asyncio.sleep(0)  # Or a flood of refused events would hold up other clients.

    async def _handle(self, frame: str | bytes) -> None:
        event_id = None
        try:
            given = await self._parse(frame)
            if isinstance(given.get("event_id"), str):
                event_id = given["event_id"][:512]
            if (type := str(given.get("type"))) not in self._handlers:
                known = ", ".join(self._handlers)
                raise invalid(f"the event {type!r:.80} is not supported; send {known}", "type")
            model, handle = self._handlers[type]
            with checking():
                event = model.model_validate(given)
            if type != _APPEND:
                await self._hear()
            await handle(event)
        except Exception as error:
            self._channel.report(error, event_id)

    async def _parse(self, frame: str | bytes) -> dict[str, Any]:
        if len(frame) > (limit := self._conversation.max_bytes):
            raise Refusal(413, "too_large", f"an event is at most {limit // 2**20} MiB")
        self._context.body_bytes = len(frame)
        given = await self._context.off_loop(
            parse, frame.encode() if isinstance(frame, str) else frame
        )
        if not isinstance(given, dict):
            raise invalid("an event is a JSON object with a type")
        return given

    async def _update(self, event: events.UpdateSession) -> None:
        with checking("session"):
            settings = Settings.model_validate(self._settings.changed(event.session))
        await self._check(settings)
        self._settings = settings
        self._emit_settings("session.updated")

    async def _check(self, settings: Settings) -> None:
        if self._is_kept and settings.truncation == "auto":
            raise invalid(
                "truncation would drop a named session's messages; give it a window",
                "session.truncation",
            )
        if settings.model != self._settings.model:
            chosen = Modelled(model=settings.model, adapter=None)
            settings.model, settings.adapter = self._service.choose_model(chosen), chosen.adapter
        await self._intake.check(settings)

    def _emit_settings(self, type: str) -> None:
        names = {"id": self._conversation.session.id, "object": "realtime.session"}
        self._channel.emit(type, session=self._settings.describe() | names)

    async def _append(self, event: events.Append) -> None:
        self._microphone.append(await self._intake.decode(event.audio), self._settings.audio.input)

    async def _hear(self) -> None:
        with self._channel.reporting():
            async for found in self._microphone.hear(self._settings.audio.input):
                with self._channel.reporting():
                    await self._act_on(found)

    async def _act_on(self, found: Event) -> None:
        turns, emit = self._settings.audio.input.turn_detection, self._channel.emit
        assert turns
        match found:
            case SpeechStarted(seconds):
                start = {"audio_start_ms": round(seconds * 1000), "item_id": self._utterance_id}
                emit("input_audio_buffer.speech_started", **start)
                if self._active and turns.interrupt_response:
                    await self._active.stop("turn_detected", self._active.played_seconds)
            case SpeechStopped(seconds):
                end = {"audio_end_ms": round(seconds * 1000), "item_id": self._utterance_id}
                emit("input_audio_buffer.speech_stopped", **end)
            case Audio():
                if await self._add_utterance(found) and turns.create_response:
                    await self._respond({})

    async def _commit(self, event: events.Event) -> None:
        self._conversation.require_room()
        await self._add_utterance(await self._microphone.take())

    async def _clear(self, event: events.Event) -> None:
        await self._microphone.clear()
        self._channel.emit("input_audio_buffer.cleared")

    async def _add_utterance(self, audio: Audio) -> bool:
        """Says whether it had words."""
        part: dict[str, Any] = {"type": "input_audio", "transcript": None}
        item = Item({"type": "message", "role": "user", "content": [part]}, self._utterance_id)
        self._utterance_id = new_id("item")
        self._conversation.require_room(item)
        self._conversation.add(item)
        before = self._conversation.before(item)
        self._channel.emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=before)
        self._emit_item("added", item)
        try:
            part["transcript"] = await self._intake.transcribe(audio, self._settings)
        except Exception as error:
            failure = as_refusal(error).body["error"]
            self._channel.emit(
                f"{_TRANSCRIPTION}.failed", item_id=item.id, content_index=0, error=failure
            )
        else:
            self._emit_transcript(item, 0, audio.seconds)
        self._emit_item("done", item)
        return bool(part["transcript"])

    def _emit_transcript(self, item: Item, index: int, seconds: float) -> None:
        if self._settings.audio.input.transcription:
            text = item.parts[index]["transcript"]
            place = {"item_id": item.id, "content_index": index}
            usage = {"type": "duration", "seconds": seconds}
            self._channel.emit(f"{_TRANSCRIPTION}.delta", **place, delta=text)
            self._channel.emit(f"{_TRANSCRIPTION}.completed", **place, transcript=text, usage=usage)

    def _emit_item(self, stage: str, item: Item) -> None:
        before = self._conversation.before(item)
        self._channel.emit(
            f"conversation.item.{stage}", previous_item_id=before, item=item.describe()
        )

    async def _create(self, event: events.CreateItem) -> None:
        item = event.item.as_item()
        heard = await self._intake.read(item, self._settings)
        self._conversation.require_room(item)
        self._conversation.add(item, event.previous_item_id)
        if item is not self._conversation.items[-1]:
            await self._save_edit()
        self._emit_item("added", item)
        for index, seconds in heard.items():
            self._emit_transcript(item, index, seconds)
        self._emit_item("done", item)

    async def _retrieve(self, event: events.AboutItem) -> None:
        item = self._conversation.find(event.item_id)
        self._channel.emit("conversation.item.retrieved", item=item.describe())

    async def _delete(self, event: events.AboutItem) -> None:
        item = self._conversation.find(event.item_id)
        if self._active and item in self._active.output.items:
            await self._active.stop("client_cancelled")
        self._conversation.remove(item)
        await self._save_edit()
        self._channel.emit("conversation.item.deleted", item_id=item.id)

    async def _truncate(self, event: events.Truncate) -> None:
        item, seconds = self._conversation.find(event.item_id), event.audio_end_ms / 1000
        if not item.is_spoken:
            raise invalid("only an answer that was spoken here can be truncated", "item_id")
        if event.audio_end_ms > (sent := math.ceil(item.seconds * 1000)):
            raise invalid(f"audio_end_ms is past the item's {sent} ms of audio", "audio_end_ms")
        if self._active and item is self._active.output.message:
            await self._active.stop("client_cancelled", seconds)
        item.parts[0]["transcript"] = item.heard(seconds)
        await self._save_edit()
        place = {"item_id": item.id, "content_index": 0, "audio_end_ms": event.audio_end_ms}
        self._channel.emit("conversation.item.truncated", **place)

    async def _create_response(self, event: events.CreateResponse) -> None:
        await self._respond(event.response)

    async def _respond(self, changes: dict[str, Any]) -> None:
        with checking("response"):
            settings = ResponseSettings.model_validate(self._settings.changed(changes))
        if changes:
            await self._check(settings)
        own_input = None
        if settings.input is not None:
            own_input = [await self._input(each) for each in settings.input]
        if settings.conversation == "auto":
            self._conversation.require_room()
            if self._active:
                message = f"the response {self._active.id} is in progress; wait, or cancel it"
                raise Refusal(409, "conversation_already_has_active_response", message)
        if not self._channel.is_open:
            return
        parts = self._service, self._context.tenant, self._channel, self._conversation
        response = Response(*parts, settings, own_input)
        self._responses = [*(each for each in self._responses if each.is_active), response]
        if response.joins_conversation:
            self._latest = response
        response.start(self._save)

    async def _input(self, given: dict[str, Any]) -> Item:
        if given.get("type") == "item_reference":
            return self._conversation.find(str(given.get("id")), "response.input")
        with checking("response", "input"):
            item = NewItem.model_validate(given).as_item()
        await self._intake.read(item, self._settings)
        return item

    async def _cancel(self, event: events.CancelResponse) -> None:
        wanted = event.response_id or (self._latest and self._latest.id)
        response = next((each for each in self._responses if each.id == wanted), None)
        # A client that interrupts also cancels what its speech or its truncation has just stopped.
        if response is None or not (response.is_active or response.stopped_by):
            raise Refusal(400, "response_cancel_not_active", "there is no response to cancel")
        await response.stop("client_cancelled")

    async def _save_edit(self) -> None:
        if not self._active:  # Which has the session, and saves as it ends.
            await self._save()

    async def _save(self) -> None:
        """Any other session catches up at its next response, since no one can look before."""
        if self._is_kept:
            with self._channel.reporting():
                await self._conversation.save(self._settings.prompt_options())
