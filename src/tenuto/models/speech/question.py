"""The recordings in what was sent: found, cut to Whisper's window, and replaced by their text."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tenuto.errors import InvalidInput
from tenuto.identity import digest
from tenuto.media.audio import RATE, RAW_BYTES_A_SECOND, Audio, NotSound, read_audio, read_raw
from tenuto.media.image import is_image
from tenuto.media.text import from_base64
from tenuto.media.video import is_video
from tenuto.models.chat.messages import Message

WINDOW = 30 * RATE
CUT_WITHIN = 10 * RATE
PAUSE = RATE // 5
SILENT_PEAK = 1e-3
QUIET_LEVEL = 0.03
STEADY_RATIO = 1.5
"""The most by which the loudest and the quietest moment of a hiss differ."""
MAX_SECONDS_A_TURN = 1800
MAX_RECORDINGS = 128
"""In one turn. However short it is, each costs Whisper as much as 30 seconds do."""

_MARK = re.compile(r"<audio [0-9a-f]{64}>")


class Recording(NamedTuple):
    mark: str
    """Made from its samples. It stands in the message until there is a transcript."""
    windows: list[np.ndarray]
    """The parts that are not silent, none longer than `WINDOW`."""


class Question:
    """What was sent, with a mark for each recording, so that the chat model can check it now."""

    def __init__(self, content: Any, messages: Any, *, listens: bool, sees: bool) -> None:
        self._listens, self._sees = listens, sees
        self._seconds = self.lost_seconds = 0.0
        self.spoken: list[list[Recording]] = []
        """The recordings of each message that has any."""
        is_list = isinstance(messages, list | tuple)
        given = [each.get("content") for each in messages if _is_users(each)] if is_list else []
        parts = (part for each in (*given, content) for part in _parts(each))
        if sum(map(self._is_recording, parts)) > MAX_RECORDINGS:
            raise InvalidInput(
                f"one turn takes {MAX_RECORDINGS} recordings at most; join them, or send earlier "
                "messages as text"
            )
        if is_list:  # What is malformed is the chat model's to refuse.
            messages = [
                {**message, "content": self._mark(message.get("content"))}
                if _is_users(message)
                else message
                for message in messages
            ]
        self.messages, self.content = messages, self._mark(content)

    def _mark(self, content: Any) -> Any:
        parts = _parts(content)
        found = list(map(self._record, parts))
        if not any(found):
            return content
        self.spoken.append(list(filter(None, found)))
        return [each.mark if each else part for each, part in zip(found, parts, strict=True)]

    def _is_recording(self, part: Any) -> bool:
        if isinstance(part, Mapping):
            return part.get("type") == "input_audio"
        if isinstance(part, os.PathLike | bytes | bytearray):
            return self._listens and not (self._sees and (is_image(part) or is_video(part)))
        return isinstance(part, Audio) or _is_samples(part)

    def _record(self, part: Any) -> Recording | None:
        if getattr(part, "ndim", None) == 1:
            raise InvalidInput("samples need their rate: send (samples, rate)")
        if not self._is_recording(part):
            return None
        if isinstance(part, Mapping):
            return self._read(_from_base64(part.get("input_audio")))
        with suppress(NotSound):  # A picture is for the chat model to refuse.
            return self._read(part)
        return None

    def _read(self, source: object) -> Recording:
        if not self._listens:
            raise InvalidInput("this engine takes no audio; start it with listen= a Whisper model")
        audio = read_audio(source)
        self._seconds += audio.seconds
        self.lost_seconds += audio.lost_seconds
        if self._seconds > MAX_SECONDS_A_TURN:
            raise InvalidInput(
                f"one turn takes {MAX_SECONDS_A_TURN} seconds of audio at most; send earlier "
                "messages as text"
            )
        audible = [each for each in windows(audio.samples) if not _is_silent(each)]
        return Recording(f"<audio {digest(audio.samples).hex()}>", audible)


def windows(samples: np.ndarray) -> list[np.ndarray]:
    """Each but the last ends at the quietest moment near its limit, so that no word is cut."""
    parts = []
    while len(samples) > WINDOW:
        energy = np.square(samples[WINDOW - CUT_WITHIN : WINDOW]).reshape(-1, PAUSE).sum(axis=1)
        cut = WINDOW - int(energy[::-1].argmin()) * PAUSE - PAUSE // 2
        parts.append(samples[:cut])
        samples = samples[cut:]
    return [*parts, samples]


def _is_silent(samples: np.ndarray) -> bool:
    """Or is a quiet, steady noise, in which Whisper would hear words."""
    if np.abs(samples).max() <= SILENT_PEAK:
        return True
    if len(samples) < 4 * PAUSE or samples.std() > QUIET_LEVEL:
        return False
    levels = samples[: len(samples) // PAUSE * PAUSE].reshape(-1, PAUSE).std(axis=1)
    return bool(levels.max() < STEADY_RATIO * levels.min())


def fill_in(message: Message, transcripts: Mapping[str, str]) -> Message:
    """A message that the chat model has parsed, with each mark replaced by its transcript."""

    def fill(text: str) -> str:
        return _MARK.sub(lambda mark: transcripts.get(mark[0], mark[0]), text)

    if isinstance(content := message["content"], str):
        return message | {"content": fill(content)}
    parts = [part | {"text": fill(part["text"])} if "text" in part else part for part in content]
    return message | {"content": parts}


def _is_users(message: Any) -> bool:
    return isinstance(message, Mapping) and message.get("role") == "user"


def _parts(content: Any) -> Sequence[Any]:
    is_list = isinstance(content, list | tuple) and not _is_samples(content)
    return content if is_list else [content]


def _is_samples(part: Any) -> bool:
    match part:
        case (samples, int() | float() | np.number()):
            return hasattr(samples, "ndim")
    return False


def _from_base64(field: Any) -> bytes | Audio:
    try:
        data = from_base64(field["data"])
    except (TypeError, KeyError, AttributeError, ValueError):
        raise InvalidInput("input_audio.data must be a sound file's bytes in base64") from None
    format = str(field.get("format"))
    return read_raw(data, format) if format in RAW_BYTES_A_SECOND else data
