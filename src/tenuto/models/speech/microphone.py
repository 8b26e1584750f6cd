"""A stream that receives sound without end, and cuts it into utterances."""

from array import array
from enum import Enum
from typing import NamedTuple

import numpy as np

from tenuto.errors import InvalidInput
from tenuto.media.audio import MAX_SECONDS, RATE, Audio, Resampler
from tenuto.memory.budget import Budget
from tenuto.models.speech.detector import FRAME, Detector, Memory
from tenuto.ops.model import Receive, Turn
from tenuto.ops.work import Call

SHORTEST_SPEECH = 3 * FRAME
"""A click is shorter, and interrupts no one."""
HYSTERESIS = 0.15
"""How far below the threshold speech must fall to end, as in Silero's own recipe."""


class Detection(NamedTuple):
    threshold: float
    padding_seconds: float
    """How much of what came before the speech is kept with it."""
    silence_seconds: float
    """How long a pause ends it."""


class Sound(NamedTuple):
    audio: Audio
    detection: Detection | None
    """With none, the sound is held until `Order.TAKE`."""


class Order(Enum):
    TAKE = "give all that is held as an utterance"
    CLEAR = "drop it"


class SpeechStarted(NamedTuple):
    seconds: float


class SpeechStopped(NamedTuple):
    seconds: float


Event = SpeechStarted | SpeechStopped | Audio


class Heard(NamedTuple):
    events: list[Event]
    """An utterance follows each stop."""
    held_seconds: float


class Listener:
    """Places are counts of samples. The sound that it holds counts against the budget."""

    def __init__(self, detector: Detector, budget: Budget, start_seconds: float) -> None:
        self._detector, self._budget, self._resampler = detector, budget, Resampler()
        self._held = array("f")
        self._start = self._rated = round(start_seconds * RATE)
        """Where `_held` begins, and how far the detector has come."""
        self._memory, self._speaking = Memory(), False
        self._run = 0
        """For how long the sound has been at odds with `_speaking`."""

    def run(self) -> Turn[None]:
        try:
            while (given := (yield Receive())) is not None:
                if isinstance(given, Sound):
                    events = yield from self._hear(given)
                elif isinstance(given, Order):
                    taken = self._take(self._end)
                    self._begin_again()
                    events = [taken] if given is Order.TAKE else []
                else:
                    raise InvalidInput("detect_speech takes a Sound or an Order; use /v1/realtime")
                yield Heard(events, len(self._held) / RATE)
        finally:
            self._take(self._end)

    @property
    def _end(self) -> int:
        return self._start + len(self._held)

    def _hear(self, sound: Sound) -> Turn[list[Event]]:
        samples, detection = self._resampler.convert(sound.audio), sound.detection
        self._budget.charge(samples.nbytes)
        self._held.frombytes(samples.tobytes())
        if detection is None:
            self._begin_again()
            return []
        self._memory, chances = yield Call(self._detector.rate, (self._memory, samples))
        return [event for chance in chances for event in self._advance(chance, detection)]

    def _advance(self, chance: float, detection: Detection) -> list[Event]:
        self._rated += FRAME
        if not self._speaking:
            self._run = self._run + FRAME if chance >= detection.threshold else 0
            self._take(self._rated - self._run - round(detection.padding_seconds * RATE))
            if self._run < SHORTEST_SPEECH:
                return []
            self._speaking, self._run = True, 0
            return [SpeechStarted(self._start / RATE)]
        if chance >= detection.threshold:
            self._run = 0
        elif self._run or chance < max(detection.threshold - HYSTERESIS, 0.01):
            self._run += FRAME
        has_paused = self._run > detection.silence_seconds * RATE
        if not has_paused and self._rated + FRAME - self._start <= MAX_SECONDS * RATE:
            return []
        self._speaking, self._run = False, 0
        return [SpeechStopped(self._rated / RATE), self._take(self._rated)]

    def _take(self, until: int) -> Audio:
        count = max(until - self._start, 0)
        taken = np.frombuffer(self._held[:count], np.float32)
        del self._held[:count]
        self._start += count
        self._budget.release(taken.nbytes)
        return Audio(taken, RATE)

    def _begin_again(self) -> None:
        self._memory, self._speaking, self._run, self._rated = Memory(), False, 0, self._end
