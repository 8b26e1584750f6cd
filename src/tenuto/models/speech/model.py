"""A chat model between a stage that listens and one that speaks. All three are one turn."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache

from tenuto.errors import InvalidInput, import_extra
from tenuto.models.chat.model import TYPICAL_REPLY_TOKENS, ChatModel
from tenuto.models.chat.request import Request
from tenuto.models.chat.state import ChatState
from tenuto.models.hub import find_folder
from tenuto.models.speech.question import Question, Recording, fill_in
from tenuto.models.speech.reply import SpokenReply, Transcript
from tenuto.models.speech.speaker import Speaker
from tenuto.models.speech.voice import Voice
from tenuto.ops.migration import StoredState
from tenuto.ops.model import Model, SideEvent, Turn
from tenuto.ops.stages import Relay
from tenuto.state import IntermediateBuffer, PagePool
from tenuto.store.keys import key_under

if TYPE_CHECKING:
    from tenuto.models.speech.whisper import Whisper

KEPT_TRANSCRIPTS = 1024
SECONDS_PER_TOKEN = 0.35
"""Only for estimating a turn's memory."""


class SpokenRequest(NamedTuple):
    chat: Request
    spoken: list[list[Recording]]
    """The recordings that each of its messages has marks for."""
    speak: bool
    lost_seconds: float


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
        speak = options.pop("speak", None)
        if not isinstance(speak, bool | None):
            raise InvalidInput(f"speak must be True or False, not {speak!r:.80}")
        if speak and not self.speaks:
            raise InvalidInput("this engine has no voice; start it with voice= a Piper voice")
        messages = options.pop("messages", None)
        question = Question(content, messages, listens=self.listens, sees=self.chat.sees)
        request = self.chat.prepare(question.content, messages=question.messages, **options)
        speaks = self.speaks and speak is not False
        return SpokenRequest(request, question.spoken, speaks, question.lost_seconds)

    def priority(self, request: SpokenRequest, /) -> int:
        return self.chat.priority(request.chat)

    def turn_bytes(self, request: SpokenRequest, /) -> int:
        hearing = self.whisper.peak_bytes if self.whisper and request.spoken else 0
        tokens = min(request.chat.options.max_tokens or TYPICAL_REPLY_TOKENS, TYPICAL_REPLY_TOKENS)
        rate = self.voice.rate if self.voice and request.speak else 0
        speaking = int(4 * rate * SECONDS_PER_TOKEN * tokens)
        return max(hearing, self.chat.turn_bytes(request.chat) + speaking)

    def headroom_bytes(self, request: SpokenRequest, settings: Mapping[str, Any], /) -> int:
        return self.chat.headroom_bytes(request.chat, settings)

    def turn(self, state: ChatState, request: SpokenRequest, /) -> Turn[SpokenReply]:
        options = request.chat.options
        extra = {"voice.repeatable": options.temperature == 0 or options.seed is not None}
        with (yield from Relay.open(self.buffer, extra=extra)) as relay:
            speaker = Speaker(self.voice if request.speak else None, relay)
            transcript, asked = None, request.chat
            if request.spoken:
                transcript, asked = yield from self._listen(relay, request, relay.namespace)
                yield from speaker.show(SideEvent(Transcript(transcript)))
            reply = yield from self.chat.turn(state, asked, speaker)
            audio = yield from speaker.audio()
        lost = request.lost_seconds
        return SpokenReply(**vars(reply), transcript=transcript, audio=audio, lost_seconds=lost)

    def _listen(
        self, relay: Relay, request: SpokenRequest, namespace: bytes
    ) -> Turn[tuple[str, Request]]:
        texts = {}
        for recording in (each for message in request.spoken for each in message):
            key = key_under(namespace, (request.chat.options.cache_salt, recording.mark))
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
        assert self.whisper
        with self._transcripts_lock:
            text = self._transcripts.get(key)
        if text is None:
            parts = []
            for window in recording.windows:
                parts.append((yield from self.whisper.transcribe(relay, window)))
            text = " ".join(filter(None, parts))
        with self._transcripts_lock:
            self._transcripts[key] = text
        return text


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
