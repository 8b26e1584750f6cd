"""Upright frames from a file, a camera or a stream, chosen by their own timestamps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tenuto.cancellation import raise_if_cancelled
from tenuto.errors import InvalidInput, NotFound, import_extra
from tenuto.media.colour import Signal
from tenuto.media.files import File, declared_size, name_of, open_file, size_of
from tenuto.media.image import MAX_SIDE, check_size, is_image, read_image, refuse_svg
from tenuto.media.rgb import Pixels, orient, shrinkage

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

MAX_FRAME_PIXELS = 8192 * 4352
"""8K, the most that H.264's and HEVC's levels allow."""
TIMEOUT_SECONDS = 30.0
"""How long a stream may stay silent."""

# Containers round their timestamps, Matroska to a millisecond.
_ROUNDING_SECONDS = 1e-3
# Going by a name such as notes.txt, FFmpeg would draw any file as a terminal's screen.
_TEXT_ART = ("tty", "bin", "xbin", "adf", "idf")
# FFmpeg gives each tile of a phone's HEIC photo as a video of its own.
_PHOTO_BRANDS = ("heic", "heix", "mif1")


class Frame(NamedTuple):
    time: float
    """Seconds since the first frame."""
    pixels: Pixels


class Video:
    """An open source of frames; use it in a `with` block.

    A Path or bytes can open nothing further, whatever they hold. A string is given to FFmpeg as
    it is, so it may be a URL, a playlist or a device: pass one only if it is the user's own.
    `spend` is told the pixels of each frame before it is decoded.
    """

    def __init__(
        self,
        source: File | str,
        *,
        format: str | None = None,
        spend: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.name, self._spend = name_of(source, "video"), spend
        self.skipped = 0
        """How many frames so far could not be decoded."""
        with ExitStack() as resources:
            self._container = _open(source, format, resources)
            if (stream := _picture_stream(self._container)) is None:
                raise InvalidInput(f"{self.name} holds no video; give a video or an image")
            if stream.codec_context is None:
                raise InvalidInput(f"FFmpeg has no decoder for {self.name}; convert it to H.264")
            decoder = stream.codec_context
            check_size(decoder.width, decoder.height, self.name, MAX_FRAME_PIXELS)
            decoder.options["max_pixels"] = str(MAX_FRAME_PIXELS)
            self._stream = stream
            self._resources = resources.pop_all()
        self.duration = _duration(self._container, stream)
        """In seconds; None if the source does not say, as a live one does not."""
        self.total_pixels = stream.frames * decoder.width * decoder.height
        """Of all its frames, or 0 if it does not say how many it has."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    def frames(self, fps: float = 1.0, start: float = 0, end: float = math.inf) -> Iterator[Frame]:
        """The first frame of every `1 / fps` seconds that has one, from `start` to before `end`."""
        if not 0 < fps < math.inf:
            raise InvalidInput(f"fps must be a positive number, not {fps!r}")
        if not 0 <= start < end:
            raise InvalidInput(f"start must be from 0 up to before end, not {start!r} to {end!r}")
        due = 0.0
        for time, frame in self._timed(start):
            if time + _ROUNDING_SECONDS >= end:
                return
            if (tick := (time + _ROUNDING_SECONDS - start) * fps // 1) >= due:
                due = tick + 1
                yield Frame(time, _upright(frame, _as_shown(frame, self._stream)))

    def _timed(self, start: float) -> Iterator[tuple[float, VideoFrame]]:
        """Every frame from `start` on, and perhaps some before, at times that never fall."""
        frames = self._decoded()
        if (first := next(frames, None)) is None:
            # Some decoders give no size for a frame that is past `max_pixels`.
            raise InvalidInput(
                f"no frame of {self.name} can be decoded: it is damaged, or past the limit of "
                f"{MAX_FRAME_PIXELS:,} pixels a frame; copy it again, or scale it down"
            )
        yield 0.0, first
        time, origin = 0.0, first.time or 0.0
        # Other formats have no index, and a seek in them may land past the frame that is wanted.
        indexed = self._container.format.name.startswith(("mov", "matroska"))
        if start and indexed and self._stream.time_base:
            with suppress(import_extra("av", "media").FFmpegError):
                offset = int((origin + start) / self._stream.time_base)
                self._container.seek(offset, stream=self._stream)
                frames = self._decoded()
        interval = 1 / float(
            self._stream.codec_context.framerate or self._stream.guessed_rate or 25
        )
        for frame in frames:
            if frame.pts is None:
                time += interval
            else:
                # A clock that was set back, as when a camera restarts, carries on from here.
                if frame.time - origin < time - 1:
                    origin = frame.time - time - interval
                time = max(time, frame.time - origin)
            yield time, frame

    def _decoded(self) -> Iterator[VideoFrame]:
        av = import_extra("av", "media")
        decoder = self._stream.codec_context
        # A broadcast may be joined anywhere, and nothing shows until its next key frame.
        has_begun = self._container.format.name != "mpegts"
        try:
            for packet in self._container.demux(self._stream):
                raise_if_cancelled()
                self._spend(decoder.width * decoder.height)
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    self.skipped += has_begun
                    continue
                sound = [frame for frame in frames if not frame.is_corrupt]
                self.skipped += has_begun and len(frames) - len(sound) + packet.is_corrupt
                has_begun = has_begun or bool(sound)
                yield from sound
        except av.FFmpegError as error:
            raise InvalidInput(f"{self.name} broke off ({_cause(error)}); check it") from error


def is_video(source: File) -> bool:
    """False for an image, for audio and for what is not media. It may still be damaged."""
    if is_image(source):
        return False
    with ExitStack() as resources:
        try:
            return _picture_stream(_open(source, None, resources)) is not None
        except (InvalidInput, NotFound):
            pass
    with open_file(source) as file:
        return declared_size(file) is not None


def _open(source: File | str, format: str | None, resources: ExitStack) -> InputContainer:
    av, name = import_extra("av", "media"), name_of(source, "video")
    target: Any = source
    settings: dict[str, Any] = {"timeout": TIMEOUT_SECONDS}
    if not isinstance(source, str):
        target = resources.enter_context(open_file(source))
        refuse_svg(target, name)
        # A playlist could otherwise name other files, or hosts.
        options = {"protocol_whitelist": "none"}
        # FFmpeg decodes a few frames to learn about a stream.
        settings = {"container_options": options, "options": {"max_pixels": str(MAX_FRAME_PIXELS)}}
        if (size := size_of(target)) == 0:
            raise InvalidInput(f"{name} is empty; copy it again")
        if size and size < (declared := declared_size(target) or 0):
            raise InvalidInput(
                f"{name} is cut short: it has {size:,} bytes of at least {declared:,}; "
                "copy it again"
            )
    try:
        container: InputContainer = av.open(
            target, "r", format, metadata_errors="replace", **settings
        )
    except FileNotFoundError as error:
        raise NotFound(f"there is no file or stream {name}; check the name") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidInput(
            f"cannot open {name} ({_cause(error)}); it must be a whole video that FFmpeg reads"
        ) from error
    return resources.enter_context(container)


def _cause(error: Exception) -> str:
    if isinstance(error, import_extra("av", "media").error.ExitError):
        return f"nothing came for {TIMEOUT_SECONDS:g} s"
    return getattr(error, "strerror", None) or str(error)


def _picture_stream(container: InputContainer) -> VideoStream | None:
    """An album's cover is a video stream too."""
    if container.format.name in _TEXT_ART or container.metadata.get("major_brand") in _PHOTO_BRANDS:
        return None
    streams = container.streams.video
    return next((s for s in streams if not s.disposition & type(s.disposition).attached_pic), None)


def _duration(container: InputContainer, stream: VideoStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / 1e6 if container.duration else None


def _as_shown(frame: VideoFrame, stream: VideoStream) -> NDArray[np.uint8]:
    """In sRGB, with square pixels."""
    stretch = min(max(stream.sample_aspect_ratio or 1, 0.25), 4)
    width = min(max(round(frame.width * stretch), 1), MAX_SIDE)
    factor = shrinkage(width, frame.height)
    size = math.ceil(width / factor), math.ceil(frame.height / factor)
    has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
    if (signal := Signal(frame.color_primaries, frame.color_trc)).is_plain:
        return np.asarray(frame.reformat(*size, "rgba" if has_alpha else "rgb24").to_ndarray())
    deep = frame.reformat(*size, "rgba64le" if has_alpha else "rgb48le")
    return signal.to_srgb(deep.to_ndarray())


def _upright(frame: VideoFrame, pixels: NDArray[np.uint8]) -> Pixels:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # A player shows the point (x, y) at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        turned = abs(b) > abs(a)
        x, y = (c, b) if turned else (a, d)
        pixels = orient(pixels, transpose=turned, flip_x=x < 0, flip_y=y < 0)
    return read_image(pixels)
