"""A chat model between a stage that listens and one that speaks. All three are one turn."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache

from tenuto.errors import InvalidInput, import_extra, require_bool
from tenuto.models.chat.model import TYPICAL_REPLY_TOKENS, ChatModel
from tenuto.models.chat.request import Request
from tenuto.models.chat.state import ChatState
from tenuto.models.hub import find_folder
from tenuto.models.speech.detector import Detector
from tenuto.models.speech.microphone import Listener
from tenuto.models.speech.question import Question, Recording, fill_in
from tenuto.models.speech.reply import SpokenReply, Transcript
from tenuto.models.speech.speaker import Speaker
from tenuto.models.speech.voice import Voice
from tenuto.ops.migration import StoredState
from tenuto.ops.model import Model, SideEvent, Turn, prepared_by, verb
from tenuto.ops.stages import Relay
from tenuto.ops.work import BackgroundJob, GetScope
from tenuto.state import IntermediateBuffer, PagePool
from tenuto.store.keys import key_under

if TYPE_CHECKING:
    from tenuto.models.speech.whisper import Whisper

KEPT_TRANSCRIPTS = 1024
SECONDS_PER_TOKEN = 0.35
"""Only for estimating a turn's memory."""
SLOWEST, FASTEST = 0.25, 4


class SpokenRequest(NamedTuple):
    chat: Request
    spoken: list[list[Recording]]
    """The recordings that each of its messages has marks for."""
    speak: bool
    lost_seconds: float
    speed: float
    language: int | None
    """Whisper's token for it, unless it is to be detected."""


class SpeechModel(Model):
    """A session keeps transcripts and no sound, so its state and identity are the chat's own."""

    def __init__(self, chat: ChatModel, whisper: Whisper | None, voice: Voice | None) -> None:
        self.chat, self.whisper, self.voice = chat, whisper, voice
        self.run_ahead = chat.run_ahead
        self.listens, self.speaks = whisper is not None, voice is not None
        self.cache_groups, self.arithmetic = chat.cache_groups, chat.arithmetic
        self.cache_device, self.step_tokens = chat.cache_device, chat.step_tokens
        self.buffers_on_device = chat.buffers_on_device
        self.buffer = IntermediateBuffer(whisper.DEVICE_RESIDENT if whisper else ())
        # A client with no session sends its earlier recordings again in every request.
        self._transcripts: LRUCache[bytes, str] = LRUCache(KEPT_TRANSCRIPTS)
        self._transcripts_lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        """The chat's verbs are this model's too."""
        return getattr(vars(self).get("chat"), name)

    @property
    def identity(self) -> Mapping[str, str]:
        return self.chat.identity

    def was_identified_as(self, identity: Mapping[str, str], /) -> bool:
        return self.chat.was_identified_as(identity)

    def migrates_from(self, identity: Mapping[str, str], /) -> bool:
        return self.chat.migrates_from(identity)

    def new_state(self, pool: PagePool) -> ChatState:
        return self.chat.new_state(pool)

    def start(self, state: ChatState, /, **settings: Any) -> None:
        self.chat.start(state, **settings)

    def check_state(self, state: ChatState, /) -> None:
        self.chat.check_state(state)

    def derived(self, state: ChatState, /) -> Collection[str]:
        return self.chat.derived(state)

    def migrate(self, state: ChatState, stored: StoredState, /) -> None:
        self.chat.migrate(state, stored)

    def erase_caches(self, among: Callable[[bytes], bool], /) -> None:
        self.chat.erase_caches(among)
        with self._transcripts_lock:
            for key in list(filter(among, self._transcripts)):
                del self._transcripts[key]

    def prepare(self, content: Any, /, **options: Any) -> SpokenRequest:
        speed, language = _parse_speed(options.pop("speed", None)), options.pop("language", None)
        token = self.whisper.language_token(language) if self.whisper and language else None
        speak = options.pop("speak", None)
        if speak is not None:
            require_bool("speak", speak)
        if speak and not self.speaks:
            raise InvalidInput("this engine has no voice; start it with voice= a Piper voice")
        messages = options.pop("messages", None)
        question = Question(content, messages, listens=self.listens, sees=self.chat.sees)
        request = self.chat.prepare(question.content, messages=question.messages, **options)
        speaks = self.speaks and speak is not False
        return SpokenRequest(request, question.spoken, speaks, question.lost_seconds, speed, token)

    def priority(self, request: SpokenRequest, /) -> int:
        return self.chat.priority(request.chat)

    def turn_bytes(self, request: SpokenRequest, /) -> int:
        hearing = self.whisper.peak_bytes if self.whisper and request.spoken else 0
        tokens = min(request.chat.options.max_tokens or TYPICAL_REPLY_TOKENS, TYPICAL_REPLY_TOKENS)
        rate = self.voice.rate if self.voice and request.speak else 0
        speaking = int(4 * rate * SECONDS_PER_TOKEN * tokens / request.speed)
        return max(hearing, self.chat.turn_bytes(request.chat) + speaking)

    def headroom_bytes(self, request: SpokenRequest, settings: Mapping[str, Any], /) -> int:
        return self.chat.headroom_bytes(request.chat, settings)

    def turn(self, state: ChatState, request: SpokenRequest, /) -> Turn[SpokenReply]:
        with (yield from self._relay(request)) as relay:
            speaker = Speaker(self.voice if request.speak else None, relay)
            transcript, asked = None, request.chat
            if request.spoken:
                transcript, asked = yield from self._listen(relay, request)
                yield from speaker.show(SideEvent(Transcript(transcript)))
            reply = yield from self.chat.turn(state, asked, speaker)
            audio = yield from speaker.audio()
        lost = request.lost_seconds
        return SpokenReply(**vars(reply), transcript=transcript, audio=audio, lost_seconds=lost)

    def _prepare_recording(self, audio: Any, /, language: str | None = None) -> SpokenRequest:
        request = self.prepare([audio], language=language, speak=False, max_tokens=1)
        if not request.spoken:
            raise InvalidInput(f"transcribe takes one recording, not {type(audio).__name__}")
        return request

    @verb
    @prepared_by(_prepare_recording)
    def transcribe(self, state: ChatState, request: SpokenRequest, /, **_: Any) -> Turn[str]:
        """A recording's text, which is empty if it has no speech. The session stays as it is."""
        with (yield from self._relay(request)) as relay:
            return (yield from self._write_down(relay, request.spoken[0][0]))

    @verb
    def detect_speech(self, state: ChatState, /, start_seconds: float = 0.0) -> Turn[None]:
        """A stream that answers each `Sound` or `Order` with what it has `Heard`."""
        detector = yield BackgroundJob(lambda: self._detector)
        yield from Listener(detector, (yield GetScope()).pool.budget, start_seconds).run()

    @cached_property
    def _detector(self) -> Detector:
        return Detector()

    def _relay(self, request: SpokenRequest) -> Turn[Relay]:
        options = request.chat.options
        repeatable = options.temperature == 0 or options.seed is not None
        voice = {"repeatable": repeatable, "speed": request.speed}
        return Relay.open(self.buffer, extra={"voice": voice, "language": request.language})

    def _listen(self, relay: Relay, request: SpokenRequest) -> Turn[tuple[str, Request]]:
        texts, salt = {}, request.chat.options.cache_salt
        for recording in (each for message in request.spoken for each in message):
            key = key_under(relay.namespace, (salt, request.language, recording.mark))
            texts[recording.mark] = yield from self._transcribe(relay, recording, key)
        marked = request.chat.messages
        messages = [fill_in(message, texts) for message in marked]
        last = messages[-1]["content"]
        if last != marked[-1]["content"] and isinstance(last, str) and not last.strip():
            raise InvalidInput(
                "no speech was heard in the audio; check the microphone and its level"
            )
        transcript = "\n".join(filter(None, (texts[each.mark] for each in request.spoken[-1])))
        return transcript, request.chat._replace(messages=messages, raw=None)

    def _transcribe(self, relay: Relay, recording: Recording, key: bytes) -> Turn[str]:
        with self._transcripts_lock:
            text = self._transcripts.get(key)
        if text is None:
            text = yield from self._write_down(relay, recording)
        with self._transcripts_lock:
            self._transcripts[key] = text
        return text

    def _write_down(self, relay: Relay, recording: Recording) -> Turn[str]:
        assert self.whisper
        parts = []
        for window in recording.windows:
            parts.append((yield from self.whisper.transcribe(relay, window)))
        return " ".join(filter(None, parts))


def _parse_speed(speed: Any) -> float:
    if speed is None:
        return 1.0
    if not (isinstance(speed, Real) and SLOWEST <= float(speed) <= FASTEST):
        raise InvalidInput(f"speed must be from {SLOWEST} to {FASTEST}, not {speed!r:.80}")
    return float(speed)


def load(load_chat: Callable[[], Model], *, listen: Any, voice: Any) -> SpeechModel:
    """What can fail quickly comes first."""
    if not all(isinstance(name, str | os.PathLike | None) for name in (listen, voice)):
        raise InvalidInput(
            'listen and voice are names or paths, such as listen="openai/whisper-base" and '
            'voice="en_US-ljspeech-medium"'
        )
    import_extra("av", "speech")
    piper = None if voice is None else Voice(voice)
    folder = None if listen is None else find_folder(listen)
    chat = load_chat()
    if not isinstance(chat, ChatModel):
        raise InvalidInput(f"listen and voice need a chat model, not a {type(chat).__name__}")
    if folder is None:
        return SpeechModel(chat, None, piper)
    from tenuto.models.speech.whisper import Whisper  # transformers' models take seconds to import.

    return SpeechModel(chat, Whisper(folder, chat.cache_device), piper)
