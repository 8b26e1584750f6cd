"""The audience of a spoken reply: it says each sentence as soon as that is written."""

from collections import Counter

import numpy as np

from tenuto.media.audio import Audio
from tenuto.models.chat.reply import Audience
from tenuto.models.speech.sentences import Sentences
from tenuto.models.speech.voice import Voice
from tenuto.ops.model import SideEvent, Turn, WaitForReader
from tenuto.ops.reply import Reasoning
from tenuto.ops.stages import Relay
from tenuto.ops.work import Work


class Speaker(Audience):
    def __init__(self, voice: Voice | None, relay: Relay) -> None:
        self._voice, self._relay, self._sentences = voice, relay, Sentences()
        self._shown: list[type] = []
        """The kind of each output, to tell how much text and sound a reader who stops has had."""
        self._heard: Counter[type] | None = None
        self._sounds: list[Audio] = []
        self._unsaid = ""
        """What the last sentences end in that is no word. It goes with the next that is."""

    def follow(self, work: Work) -> None:
        self._relay.interrupted = work

    def tell(self, piece: str | SideEvent | None) -> Turn[bool]:
        if piece is not None:
            yield from self.show(piece)
        if isinstance(piece, str):
            yield from self._say(self._sentences.push(piece))
        return bool((yield None))

    def count_heard(self) -> Turn[int]:
        heard = yield from self._finish()
        return heard[str] + heard[Reasoning]

    def audio(self) -> Turn[Audio | None]:
        """All the sound that the reader took."""
        phrases = (yield from self._finish())[Audio]
        return _joined(self._sounds[:phrases], self._voice.rate) if self._voice else None

    def show(self, output: str | SideEvent) -> Turn[None]:
        self._shown.append(type(output.event) if isinstance(output, SideEvent) else str)
        yield output

    def _finish(self) -> Turn[Counter[type]]:
        """Speak the rest, wait for the reader, and count what it took."""
        if self._heard is None:
            yield from self._say(self._sentences.flush())
            self._heard = Counter(self._shown[: (yield WaitForReader())])
        return self._heard

    def _say(self, sentences: list[str]) -> Turn[None]:
        for sentence in sentences:
            before = self._unsaid
            self._unsaid += sentence
            if not (self._voice and sentence.strip() and (yield None)):
                continue
            for phrase in (yield from self._voice.phrases(self._relay, sentence)):
                if phrase.words:
                    (first, end), *rest = phrase.words
                    phrase, before = phrase._replace(words=[(before + first, end), *rest]), ""
                self._unsaid = self._unsaid[sum(len(word) for word, _ in phrase.words) :]
                if (yield None):
                    self._sounds.append((yield from self._voice.speak(self._relay, phrase)))
                    yield from self.show(SideEvent(self._sounds[-1]))


def _joined(sounds: list[Audio], rate: int) -> Audio:
    words, start = [], 0.0
    for sound in sounds:
        words += [(word, start + end) for word, end in sound.words]
        start += sound.seconds
    samples = np.concatenate([np.zeros(0, np.float32), *(sound.samples for sound in sounds)])
    return Audio(samples, rate, words=tuple(words))
