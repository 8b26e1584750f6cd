"""Sound: reads it as people save it, and encodes it."""

from __future__ import annotations

import io
import itertools
import os
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tenuto.cancellation import raise_if_cancelled
from tenuto.errors import InvalidInput, import_extra
from tenuto.media.files import name_of, open_file
from tenuto.media.truncation import ends_early, states_its_length
from tenuto.media.wav import Wav, find_wavs

RATE = 16_000
MAX_SECONDS = 600
MAX_CHANNELS = 32
MAX_JOINED_FILES = 1000
MOST_LOST = 0.1
"""The share of a recording that may be damaged."""
RATES = range(1_000, 768_001)

# The container, the codec, and the rate unless the sound keeps its own.
_ENCODINGS = {
    "wav": ("wav", "pcm_s16le", None),
    "mp3": ("mp3", "libmp3lame", 24_000),
    "flac": ("flac", "flac", None),
    "opus": ("ogg", "libopus", 24_000),
    "aac": ("adts", "aac", 24_000),
    "pcm16": ("s16le", "pcm_s16le", 24_000),
    "g711_ulaw": ("mulaw", "pcm_mulaw", 8_000),
    "g711_alaw": ("alaw", "pcm_alaw", 8_000),
}
FORMATS = tuple(_ENCODINGS)
RAW_BYTES_A_SECOND = {"pcm16": 48_000, "g711_ulaw": 8_000, "g711_alaw": 8_000}
"""The formats that are samples with no header."""
_SUFFIXES = {f".{name}": name for name in FORMATS if "_" not in name} | {".ogg": "opus"}


class NotSound(InvalidInput):
    """The file is media of another kind, such as a picture."""


@dataclass(frozen=True, eq=False)
class Audio:
    samples: np.ndarray
    """One channel of float32, between -1 and 1."""
    rate: int
    lost_seconds: float = 0.0
    """How much of its file could not be decoded, and is left out."""
    words: tuple[tuple[str, float], ...] = ()
    """If a voice made it: each word, with the spaces before it, and the second at which it ends."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def encode(self, format: str) -> bytes:
        """A file's bytes. "pcm16" has no header: it is little-endian samples at 24 kHz."""
        if format not in FORMATS:
            raise InvalidInput(f"format must be one of {', '.join(FORMATS)}, not {format!r:.80}")
        kind, codec, rate = _ENCODINGS[format]
        samples = self.samples
        if not codec.startswith("pcm"):  # Less than one frame makes a file that nothing opens.
            samples = np.pad(samples, (0, max(self.rate // 10 - len(samples), 0)))
        file = io.BytesIO()
        with _av().open(file, "w", format=kind) as container:
            stream = container.add_stream(codec, rate or self.rate, layout="mono")
            container.start_encoding()
            for frame in (*_frames(samples, self.rate), None):
                container.mux(stream.encode(frame))
        return file.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file in the format that its suffix names."""
        data = self.encode(format_for(path))
        try:
            Path(path).write_bytes(data)
        except OSError as error:
            raise InvalidInput(f"cannot write {path} ({error.strerror}); choose another") from error


class Resampler:
    """Brings a sound that comes in pieces to `RATE`, with no click between them."""

    def __init__(self) -> None:
        self._rate = 0

    def convert(self, piece: Audio) -> np.ndarray:
        if piece.rate != self._rate:
            self._rate, self._resampler = piece.rate, _av().AudioResampler("flt", rate=RATE)
        frames = map(self._resampler.resample, _frames(piece.samples, piece.rate))
        parts = [frame.to_ndarray()[0] for some in frames for frame in some]
        return np.concatenate([np.zeros(0, np.float32), *parts])


def read_raw(data: bytes, format: str) -> Audio:
    """Samples with no header, at their format's own rate."""
    _, codec, rate = _ENCODINGS[format]
    assert rate
    _check_size("the audio", len(data) / RAW_BYTES_A_SECOND[format], 1)
    if len(data) % (RAW_BYTES_A_SECOND[format] // rate):
        raise InvalidInput(f"the audio ends in half a sample; {format} has two bytes for each")
    decoder = _av().CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = rate, "mono"
    parts = [frame.to_ndarray()[0] for frame in decoder.decode(_av().Packet(data))] if data else []
    return Audio(np.concatenate([np.zeros(0, np.float32), *parts]) / 2**15, rate)


def format_for(path: str | os.PathLike[str]) -> str:
    if format := _SUFFIXES.get(Path(path).suffix.lower()):
        return format
    raise InvalidInput(f"cannot tell a format from {path}; end it in one of {' '.join(_SUFFIXES)}")


def read_audio(source: object) -> Audio:
    """A file, its bytes, an `Audio` or `(samples, rate)`, as a new mono `Audio` at `RATE`."""
    match source:
        case Audio(samples, rate, lost):
            return replace(_from_array(samples, rate), lost_seconds=lost)
        case (samples, rate):
            return _from_array(samples, rate)
        case os.PathLike() | bytes() | bytearray() | memoryview():
            with open_file(source) as file:
                whole = file if file.seekable() else io.BytesIO(file.read())
                return _from_file(whole, name_of(source, "audio"))
    raise InvalidInput(
        f"audio is a pathlib.Path, a file's bytes or (samples, rate), not {type(source).__name__}"
    )


def _from_array(given: Any, rate: Any) -> Audio:
    if not isinstance(rate, Integral) or int(rate) not in RATES:
        raise InvalidInput(f"a sample rate is an integer such as 16000, not {reprlib.repr(rate)}")
    if hasattr(given, "detach"):  # A tensor. NumPy has no bfloat16.
        given = (given.float() if given.is_floating_point() else given).detach().cpu().numpy()
    dtype = getattr(given, "dtype", np.dtype(object))
    if not (dtype.kind == "f" or dtype in ("int16", "int32", "uint8")) or given.ndim not in (1, 2):
        raise InvalidInput(
            "samples must be an array of floats, int16, int32 or uint8, shaped [time], "
            "[time, channels] or [channels, time]"
        )
    by_channel = np.atleast_2d(given)
    if given.ndim == 2 and len(given) > given.shape[1]:
        by_channel = given.T
    _check_size("the audio", by_channel.shape[1] / int(rate), len(by_channel))
    if not by_channel.size:
        raise InvalidInput("the audio has no samples; record it again")
    pair = np.stack([by_channel.mean(axis=0, dtype=np.float32), by_channel[0]], dtype=np.float32)
    if dtype.kind != "f":
        pair /= np.float32(2 ** (8 * dtype.itemsize - 1))
    if dtype.kind == "u":  # Its silence is halfway up.
        pair -= 1
    return _mix_down(_frames(_mean_unless_cancelled_out(*pair), int(rate)), "the audio")


def _from_file(file: BinaryIO, name: str) -> Audio:
    truncated = InvalidInput(f"{name} is truncated; copy or record it again")
    wavs = list(itertools.islice(find_wavs(file), MAX_JOINED_FILES + 1))
    if len(wavs) > MAX_JOINED_FILES:
        raise InvalidInput(f"{name} is over {MAX_JOINED_FILES} files joined; save it as one")
    if ends_early(file) or any(each.is_cut for each in wavs):
        raise truncated
    decoder = _Decoder(file, name)
    try:
        audio = _mix_down(itertools.chain(*map(decoder.frames, wavs or [Wav(0)])), name)
    except (_av().FFmpegError, OSError, ValueError) as error:
        if isinstance(error, InvalidInput):
            raise
        raise InvalidInput(
            f"{name} is damaged, truncated or not audio ({getattr(error, 'strerror', error)}); "
            "send a whole file, such as WAV, MP3 or Ogg"
        ) from error
    # A stated length may include the encoder's padding.
    if audio.seconds + decoder.lost_seconds < decoder.stated_seconds - 0.25:
        raise truncated
    if decoder.lost_seconds > MOST_LOST * audio.seconds:
        raise InvalidInput(
            f"{name} is damaged: {decoder.lost_seconds:.1f} s cannot be decoded; copy it again"
        )
    return replace(audio, lost_seconds=decoder.lost_seconds)


class _Decoder:
    """Goes on past a damaged packet, as a player does."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name, self._has_length = file, name, states_its_length(file)
        self.stated_seconds = self.lost_seconds = 0.0

    def frames(self, part: Wav) -> Iterator[Any]:
        av, name = _av(), self._name
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
        options = {"protocol_whitelist": "none", "skip_initial_bytes": str(part.start)}
        options |= {"ignore_length": "1"} if part.runs_on else {}
        self._file.seek(0)
        with av.open(self._file, container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise NotSound(f"{name} has no sound in it; send audio, such as WAV, MP3 or Ogg")
            stream = container.streams.best("audio") or container.streams.audio[0]
            if self._has_length:
                self.stated_seconds = float((stream.duration or 0) * stream.time_base)
                _check_size(name, self.stated_seconds, 1)
            for packet in container.demux(stream):
                raise_if_cancelled()
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    # An MP3 may have tags or padding between its frames, which are no loss.
                    if container.format.name != "mp3":
                        self.lost_seconds += float((packet.duration or 0) * stream.time_base)


def _mix_down(frames: Iterable[Any], name: str) -> Audio:
    """Channels are averaged here, since FFmpeg's own mix changes the level of float samples."""
    pieces, length = [], 0
    # Files that were joined end to end may change rate or channels on the way.
    kinds = itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate))
    for (_, _, rate), run in kinds:
        if rate not in RATES:
            raise InvalidInput(f"{name} claims a sample rate of {rate} Hz; save it again")
        resampler = _av().AudioResampler("flt", rate=RATE)
        for frame in itertools.chain(run, [None]):
            for each in resampler.resample(frame):
                length += each.samples
                _check_size(name, length / RATE, each.layout.nb_channels)
                channels = each.to_ndarray().reshape(each.samples, -1)
                pieces.append(np.stack([channels.mean(axis=1), channels[:, 0]]))
    if not length:
        raise InvalidInput(f"{name} has no samples; record it again")
    samples = _mean_unless_cancelled_out(*np.concatenate(pieces, axis=1))
    if not np.isfinite(samples).all():
        raise InvalidInput(f"{name} has samples that are not finite numbers; record it again")
    return Audio(samples, RATE)


def _mean_unless_cancelled_out(mean: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Two channels of which one is wired backwards average to silence."""
    return np.array(first if mean.std() < first.std() / 4 else mean)


def _check_size(name: str, seconds: float, channels: int) -> None:
    if seconds > MAX_SECONDS:
        raise InvalidInput(f"{name} lasts over {MAX_SECONDS} seconds; send it in shorter parts")
    if channels > MAX_CHANNELS:
        raise InvalidInput(f"{name} has {channels} channels; send at most {MAX_CHANNELS}")


def _frames(samples: np.ndarray, rate: int) -> Iterator[Any]:
    for start in range(0, len(samples), rate):
        second = np.array(samples[None, start : start + rate], np.float32)
        frame = _av().AudioFrame.from_ndarray(second, "flt", "mono")
        frame.sample_rate, frame.pts = rate, start
        yield frame


def _av() -> Any:
    return import_extra("av", "speech")
