"""`tenuto watch`: frames go into a session as they come, and questions are put to it."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tenuto.cli.loading import open_chat_engine
from tenuto.cli.options import Device, Migrate, Revision, StoreCache, Threads, given
from tenuto.cli.terminal import count, err, note, printable
from tenuto.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from tenuto import Engine, Session
    from tenuto.media.video import Frame, Video

FRAMES, KEEPING, ANSWERS = "Frames", "The session", "Answers"

WINDOW = 4096

_PLAYLISTS = (".m3u8", ".m3u", ".mpd", ".sdp", ".ffconcat")
_LOG_SECONDS = 10


def watch(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    video: Annotated[
        str, typer.Argument(help="A file, a stream's URL, a camera, or - for standard input.")
    ],
    ask: Annotated[
        list[str] | None, typer.Option(help="A question for the end of the video; may be repeated.")
    ] = None,
    every: Annotated[
        float | None, typer.Option(help="Also ask after each such stretch, in seconds.")
    ] = None,
    device: Device = None,
    threads: Threads = None,
    revision: Revision = None,
    fps: Annotated[
        float, typer.Option(help="Frames to take from each second.", rich_help_panel=FRAMES)
    ] = 1.0,
    start: Annotated[
        float, typer.Option(help="Begin this many seconds in.", rich_help_panel=FRAMES)
    ] = 0.0,
    end: Annotated[
        float | None, typer.Option(help="Stop this many seconds in.", rich_help_panel=FRAMES)
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(help="FFmpeg's name for a device, such as v4l2.", rich_help_panel=FRAMES),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(help="Tokens in view.", show_default=str(WINDOW), rich_help_panel=KEEPING),
    ] = None,
    recall: Annotated[
        int | None,
        typer.Option(help="Frames that a question can bring back.", rich_help_panel=KEEPING),
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="The system prompt of a new one.", rich_help_panel=KEEPING)
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(help="Keep it in this folder or s3:// URL.", rich_help_panel=KEEPING),
    ] = None,
    session: Annotated[
        str, typer.Option(help="The one to start or add to.", rich_help_panel=KEEPING)
    ] = "main",
    store_cache: StoreCache = None,
    migrate: Migrate = False,
    memory: Annotated[
        str | None, typer.Option(help="The budget, such as 2GiB.", rich_help_panel=KEEPING)
    ] = None,
    temperature: Annotated[
        float, typer.Option(help="0 always takes the likeliest token.", rich_help_panel=ANSWERS)
    ] = 0.0,
    max_tokens: Annotated[
        int, typer.Option(help="The longest answer.", rich_help_panel=ANSWERS)
    ] = 256,
) -> None:
    """Watch a video and answer questions about it. For a live one, Ctrl-C marks the end."""
    if not ask and (every is not None or store is None):
        raise InvalidInput("there is nothing to answer; give --ask QUESTION")
    if every is not None and not 0 < every < math.inf:
        raise InvalidInput(f"--every must be a positive number of seconds, not {every}")
    from tenuto.media.video import Video

    options = {"temperature": temperature, "max_tokens": max_tokens}
    settings = given(system=system, window=window, recall=recall)
    with Video(_source(video), format=format) as source:
        frames = source.frames(fps, start, math.inf if end is None else end)
        # Whatever is wrong with the video shows before the model takes its time to load.
        if (first := next(frames, None)) is None:
            raise InvalidInput(f"{source.name} has no frame between --start and --end")
        with open_chat_engine(
            model,
            store=store,
            store_cache=store_cache,
            migrate=migrate,
            memory=memory,
            device=device,
            threads=threads,
            revision=revision,
        ) as engine:
            viewer = _open(engine, session, ask or [], options, settings)
            watcher = _Watcher(viewer, source, ask or [], options)
            watcher.run(itertools.chain([first], frames), every, end)


def _open(
    engine: Engine, id: str, questions: list[str], options: dict[str, Any], settings: dict[str, Any]
) -> Session:
    """The default window is only for a new session: one that exists keeps its own."""
    model: Any = engine.model
    if not getattr(model, "sees", False):
        raise InvalidInput(
            "this model cannot see; use one such as HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
        )
    for question in questions:  # Refuses a bad option now, and not after the whole video.
        model.prepare(question, **options)
    with suppress(NotFound):
        return engine.session(id, create=False, **settings)
    return engine.session(id, **{"window": min(WINDOW, model.max_context), **settings})


class _Watcher:
    """Answers go to standard output, and everything else to standard error."""

    def __init__(
        self, session: Session, video: Video, questions: list[str], options: dict[str, Any]
    ) -> None:
        self._session, self._video = session, video
        self._questions, self._options = questions, options
        self._began, self._logged = time.monotonic(), -math.inf
        self._frames, self._time = 0, 0.0

    def run(self, frames: Iterable[Frame], every: float | None, end: float | None) -> None:
        length = min(filter(None, [end, self._video.duration]), default=None)
        due, unasked = None, False
        try:
            for self._time, pixels in frames:
                self._session.observe(pixels)
                self._frames, unasked = self._frames + 1, True
                self._show_progress(length)
                if every:
                    due = self._time + every if due is None else due
                    if self._time + 1e-3 >= due:
                        due += every * (1 + (self._time + 1e-3 - due) // every)
                        unasked = False
                        self._answer(f"[{_clock(self._time)}] ")
        except KeyboardInterrupt:
            if self._video.duration or not self._frames:
                raise
        finally:
            _clear_line()
        note(f"Watched {count(self._frames, 'frame')} in {time.monotonic() - self._began:.0f} s.")
        if self._video.skipped:
            note(f"Skipped {count(self._video.skipped, 'frame')} that could not be decoded.")
        if unasked:
            self._answer(f"[{_clock(self._time)}] " if every else "")

    def _answer(self, label: str) -> None:
        _clear_line()
        for question in self._questions:
            if len(self._questions) > 1:
                note(question)
            with self._session.stream(question, **self._options) as stream:
                print(label + printable(next(stream, "").lstrip()), end="", flush=True)
                for piece in stream:
                    print(printable(piece), end="", flush=True)
            print(flush=True)
            if stream.reply.finish_reason == "length":
                note("Cut off by --max-tokens.")

    def _show_progress(self, length: float | None) -> None:
        now = time.monotonic()
        place = _clock(self._time) + (f" of {_clock(length)}" if length else "")
        pace = (now - self._began) / self._frames
        line = f"Watching {place}: {count(self._frames, 'frame')}, {pace:.1f} s each"
        if err.is_terminal:
            _clear_line()
            err.print(line, style="dim", end="", no_wrap=True, crop=True, soft_wrap=False)
        elif now - self._logged >= _LOG_SECONDS:
            self._logged = now
            note(line)


def _source(video: str) -> Path | str:
    """A file is opened as a file whatever its name; FFmpeg opens all else, playlists too."""
    if video == "-":
        return "pipe:0"
    is_file = os.path.isfile(video)  # noqa: PTH113 (Path's raises if the name is too long)
    return Path(video) if is_file and not video.lower().endswith(_PLAYLISTS) else video


def _clear_line() -> None:
    if err.is_terminal:
        print("\r\x1b[K", end="", file=err.file, flush=True)


def _clock(seconds: float) -> str:
    minutes, whole = divmod(int(seconds + 1e-3), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{whole:02}" if minutes > 59 else f"{minutes}:{whole:02}"
    )
