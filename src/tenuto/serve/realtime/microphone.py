"""The input audio buffer: a client's bytes on their way to a stream that detects speech."""

from collections.abc import AsyncIterator

from tenuto.engine.aio import BaseAsyncEngine
from tenuto.engine.sessions.async_stream import AsyncStream
from tenuto.media.audio import MAX_SECONDS, RAW_BYTES_A_SECOND, Audio, read_raw
from tenuto.models.speech.microphone import Event, Heard, Order, Sound
from tenuto.serve.http.errors import Refusal
from tenuto.serve.realtime.settings import AudioInput

STEP_SECONDS = 2
"""The most sound that the detector gets in one of the engine's steps."""
SHORTEST_SECONDS = 0.1


class Microphone:
    """Appends that came while the engine was busy go to it together, so it never falls behind."""

    def __init__(self, engine: BaseAsyncEngine, tenant: str) -> None:
        self._engine, self._tenant = engine, tenant
        self._stream: AsyncStream | None = None
        self._waiting = bytearray()
        self._seconds = self._held_seconds = 0.0
        """All that the stream was given, and the part that it still has."""

    def waiting_seconds(self, settings: AudioInput) -> float:
        return len(self._waiting) / RAW_BYTES_A_SECOND[settings.format.name]

    def append(self, data: bytes, settings: AudioInput) -> None:
        seconds = (
            self.waiting_seconds(settings) + len(data) / RAW_BYTES_A_SECOND[settings.format.name]
        )
        if seconds + (0 if settings.turn_detection else self._held_seconds) > MAX_SECONDS:
            message = f"the input buffer holds {MAX_SECONDS} seconds at most; commit or clear it"
            raise Refusal(413, "input_audio_buffer_full", message, param="audio")
        self._waiting += data

    async def hear(self, settings: AudioInput) -> AsyncIterator[Event]:
        """What is found in the sound that waits. Half a sample waits on for its other half."""
        format, turns = settings.format.name, settings.turn_detection
        width = 2 if format == "pcm16" else 1
        while whole := len(self._waiting) // width * width:
            count = min(whole, STEP_SECONDS * RAW_BYTES_A_SECOND[format])
            audio = read_raw(bytes(self._waiting[:count]), format)
            del self._waiting[:count]
            sound = Sound(audio, turns.detection if turns else None)
            for event in await self._ask(sound, audio.seconds):
                yield event

    async def take(self) -> Audio:
        if self._held_seconds < SHORTEST_SECONDS - 0.005:  # Resampling holds a little back.
            message = f"the input buffer holds under {SHORTEST_SECONDS} seconds; append audio first"
            raise Refusal(400, "input_audio_buffer_commit_empty", message)
        (audio,) = await self._ask(Order.TAKE)
        assert isinstance(audio, Audio)
        return audio

    async def clear(self) -> None:
        self._waiting.clear()
        if self._stream:
            await self._ask(Order.CLEAR)

    async def close(self) -> None:
        stream, self._stream, self._held_seconds = self._stream, None, 0.0
        if stream:
            await stream.close()

    async def _ask(self, given: Sound | Order, seconds: float = 0.0) -> list[Event]:
        if self._stream is None:
            session = await self._engine.session(tenant=self._tenant)
            # A stream that may run ahead holds up no other turn's admission while it waits.
            self._stream = session.detect_speech.stream(self._seconds, ahead=1)
        self._seconds += seconds
        try:
            await self._stream.send(given)
            heard: Heard = await anext(self._stream)
        except Exception:
            self._waiting.clear()
            await self.close()  # The next sound begins another.
            raise
        self._held_seconds = heard.held_seconds
        return heard.events
