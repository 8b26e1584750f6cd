"""The recordings in what was sent: found, cut to Whisper's window, and replaced by their text."""

import base64
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenuto.errors import InvalidInput
from tenuto.identity import digest
from tenuto.media.audio import RATE, Audio, NotSound, read_audio

WINDOW = 30 * RATE
CUT_WITHIN = 10 * RATE
PAUSE = RATE // 5
SILENT_PEAK = 1e-3
MAX_SECONDS_A_TURN = 1800


@dataclass(eq=False)
class Recording:
    windows: list[np.ndarray]
    """The parts that are not silent, none longer than `WINDOW`."""
    digest: bytes


class Question:
    """The user's messages, with a `Recording` in the place of each piece of audio."""

    def __init__(self, content: Any, messages: Any, *, listens: bool) -> None:
        self._listens = listens
        self._seconds = 0.0
        self.spoken: list[list[Recording]] = []
        """The recordings of each message that has any."""
        self._content, self._messages = _map_contents(self._find, content, messages)

    def as_text(self, texts: Mapping[Recording, str]) -> tuple[Any, Any]:
        """The content and the messages for the chat model."""

        def write(parts: Any) -> Any:
            if not isinstance(parts, list):
                return parts
            return [texts.get(part, "") if isinstance(part, Recording) else part for part in parts]

        return _map_contents(write, self._content, self._messages)

    @property
    def ends_in_speech_alone(self) -> bool:
        last = self._content
        if last is None and self._messages:
            last = self._messages[-1].get("content")
        return bool(self.spoken) and isinstance(last, list) and last == self.spoken[-1]

    def _find(self, content: Any) -> Any:
        is_list = isinstance(content, list | tuple) and not _is_samples(content)
        parts = [self._record(part) or part for part in (content if is_list else [content])]
        if recordings := [part for part in parts if isinstance(part, Recording)]:
            self.spoken.append(recordings)
        return parts if recordings else content

    def _record(self, part: Any) -> Recording | None:
        if isinstance(part, Mapping) and part.get("type") == "input_audio":
            return self._read(_from_base64(part.get("input_audio")))
        if isinstance(part, Audio) or _is_samples(part):
            return self._read(part)
        if getattr(part, "ndim", None) == 1:
            raise InvalidInput("samples need their rate: send (samples, rate)")
        if self._listens and isinstance(part, os.PathLike | bytes | bytearray):
            with suppress(NotSound):  # A picture is for the chat model to take or refuse.
                return self._read(part)
        return None

    def _read(self, source: object) -> Recording:
        if not self._listens:
            raise InvalidInput("this engine takes no audio; start it with listen= a Whisper model")
        audio = read_audio(source)
        self._seconds += audio.seconds
        if self._seconds > MAX_SECONDS_A_TURN:
            raise InvalidInput(
                f"one turn takes {MAX_SECONDS_A_TURN} seconds of audio at most; send earlier "
                "messages as text"
            )
        audible = [each for each in windows(audio.samples) if np.abs(each).max() > SILENT_PEAK]
        return Recording(audible, digest(audio.samples))


def windows(samples: np.ndarray) -> list[np.ndarray]:
    """Each but the last ends at the quietest moment near its limit, so that no word is cut."""
    parts = []
    while len(samples) > WINDOW:
        energy = np.square(samples[WINDOW - CUT_WITHIN : WINDOW]).reshape(-1, PAUSE).sum(axis=1)
        cut = WINDOW - int(energy[::-1].argmin()) * PAUSE - PAUSE // 2
        parts.append(samples[:cut])
        samples = samples[cut:]
    return [*parts, samples]


def _map_contents(change: Callable[[Any], Any], content: Any, messages: Any) -> tuple[Any, Any]:
    """What is malformed passes through, for the chat model to refuse."""
    if isinstance(messages, list | tuple):
        messages = [
            {**message, "content": change(message.get("content"))}
            if isinstance(message, Mapping) and message.get("role") == "user"
            else message
            for message in messages
        ]
    return change(content), messages


def _is_samples(part: Any) -> bool:
    match part:
        case (samples, int() | float() | np.number()):
            return hasattr(samples, "ndim")
    return False


def _from_base64(field: Any) -> bytes:
    try:
        return base64.b64decode("".join(field["data"].split()), validate=True)
    except (TypeError, KeyError, AttributeError, ValueError):
        raise InvalidInput("input_audio.data must be a sound file's bytes in base64") from None
