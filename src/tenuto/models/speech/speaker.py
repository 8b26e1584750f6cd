"""Runs a chat's turn from outside, and speaks each sentence as soon as it is written."""

from collections import Counter

from tenuto.media.audio import Audio
from tenuto.models.speech.sentences import Sentences
from tenuto.models.speech.voice import Voice
from tenuto.ops.model import SideEvent, Turn, WaitForReader
from tenuto.ops.reply import Reply
from tenuto.ops.stages import Relay
from tenuto.ops.work import Work


class Speaker:
    def __init__(self, voice: Voice | None, relay: Relay, sentences: Sentences) -> None:
        self._voice, self._relay, self._sentences = voice, relay, sentences
        self._shown: list[type] = []
        """The kind of each output, to tell how much text and sound a reader who stops has had."""
        self._heard: Counter[type] | None = None

    def show(self, output: str | SideEvent) -> Turn[bool]:
        self._shown.append(type(output.event) if isinstance(output, SideEvent) else str)
        return bool((yield output))

    def follow(self, answer: Turn[Reply]) -> Turn[tuple[Reply, Audio | None]]:
        sent = None
        while True:
            try:
                yielded = answer.send(sent)
            except StopIteration as returned:
                reply = returned.value
                break
            if isinstance(yielded, Work):
                self._relay.interrupted = yielded
                sent = yield yielded
            elif isinstance(yielded, WaitForReader):
                sent = (yield from self._finish())[str]
            else:
                if yielded is not None:
                    yield from self.show(yielded)
                    yield from self._say(self._sentences.push(yielded))
                sent = yield None
        phrases = (yield from self._finish())[Audio]
        return reply, self._voice.spoken(self._relay, phrases) if self._voice else None

    def _finish(self) -> Turn[Counter[type]]:
        """Speak the rest, wait for the reader, and count what it took."""
        if self._heard is None:
            yield from self._say(self._sentences.flush())
            self._heard = Counter(self._shown[: (yield WaitForReader())])
        return self._heard

    def _say(self, sentences: list[str]) -> Turn[None]:
        for sentence in sentences:
            if self._voice and sentence.strip() and (yield None):
                for phrase in (yield from self._voice.phrases(self._relay, sentence)):
                    if (yield None):
                        audio = yield from self._voice.speak(self._relay, phrase)
                        yield from self.show(SideEvent(audio))
