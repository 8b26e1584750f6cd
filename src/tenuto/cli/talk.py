"""`tenuto talk`: a recorded question in, a spoken answer out."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tenuto.cli.options import (
    Device,
    Memory,
    Migrate,
    Revision,
    SessionId,
    Store,
    StoreCache,
    System,
    Threads,
    Weights,
    given,
)
from tenuto.cli.terminal import note, note_if_cut_off, show_reply
from tenuto.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from tenuto import Audio, Engine, Session

SYSTEM = "You are a voice assistant. Answer in one or two short, plain sentences."


def talk(
    question: Annotated[Path, Argument(help="A recording, such as WAV, MP3 or Ogg.")],
    output: Annotated[
        Path, Option("--output", "-o", help="The answer's file: .wav, .mp3, .ogg, .flac or .aac.")
    ] = Path("answer.wav"),
    model: Annotated[
        str, Option(help="The chat model: a Hugging Face name, a folder or a GGUF file.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    listen: Annotated[str, Option(help="The Whisper model.")] = "openai/whisper-base",
    voice: Annotated[
        str, Option(help="A Piper voice's name or .onnx file.")
    ] = "en_US-ljspeech-medium",
    system: System = None,
    store: Store = None,
    session: SessionId = "main",
    store_cache: StoreCache = None,
    migrate: Migrate = False,
    memory: Memory = None,
    weights: Weights = None,
    device: Device = None,
    threads: Threads = None,
    revision: Revision = None,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 0.3,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    seed: Annotated[int | None, Option(help="Makes the answer repeatable.")] = None,
) -> None:
    """Answer a recorded question aloud. The answer's text goes to standard output."""
    from tenuto.media.audio import format_for, read_audio

    # What can fail quickly comes before the models, which take a while.
    format_for(output)
    recording = read_audio(question)
    if not output.parent.is_dir() or output.is_dir():
        raise InvalidInput(f"cannot write {output}; name a file in a folder that exists")
    if output.exists() and output.samefile(question):
        raise InvalidInput(f"the answer would overwrite {question}; give -o another name")
    note(f"Loading {listen}, {model} and {voice}")
    from tenuto.api import Engine

    settings = given(
        store=store,
        store_cache=store_cache,
        migrate=migrate,
        memory=memory,
        weights=weights,
        device=device,
        threads=threads,
        revision=revision,
    )
    options = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    with Engine(model, listen=listen, voice=voice, **settings) as engine:
        chat = _open(engine, session, system)
        turns = chat.turns
        try:
            audio = _answer(chat, recording, {"top_p": 0.9, "repetition_penalty": 1.1, **options})
            audio.save(output)
        except BaseException:
            if chat.turns > turns:  # No one has heard that answer.
                chat.rewind(to=turns)
            raise
    note(f"Wrote {audio.seconds:.1f} s of speech to {output}")


def _open(engine: Engine, id: str, system: str | None) -> Session:
    """The default prompt is only for a new session: one that exists keeps its own."""
    with suppress(NotFound):
        return engine.session(id, create=False, system=system)
    return engine.session(id, system=SYSTEM if system is None else system)


def _answer(chat: Session, recording: Audio, options: dict[str, Any]) -> Audio:
    from tenuto import Reasoning

    note(f"Listening to {recording.seconds:.1f} s of audio")
    if recording.lost_seconds:
        note(f"Skipped {recording.lost_seconds:.2f} s that could not be decoded")
    with chat.stream(recording, **options) as stream:
        events = stream.events()
        note(f"Heard: {next(events).text}")
        show_reply(each for each in events if isinstance(each, str | Reasoning))
    print(flush=True)
    note_if_cut_off(stream.reply)
    audio: Audio = stream.reply.audio
    return audio
