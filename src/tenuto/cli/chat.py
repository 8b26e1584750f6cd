"""`tenuto chat`: its options, and the loop that reads lines."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated

import typer

from tenuto.cli.conversation import Conversation
from tenuto.cli.loading import open_chat_engine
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
)
from tenuto.cli.terminal import note, out, printable, report
from tenuto.errors import InvalidInput, TenutoError

SAMPLING = "Sampling"


def chat(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a folder or a GGUF file.")],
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
    adapter: Annotated[
        str | None, typer.Option(help="A LoRA adapter for this run: a folder or a hub name.")
    ] = None,
    temperature: Annotated[
        float, typer.Option(help="0 always takes the likeliest token.", rich_help_panel=SAMPLING)
    ] = 0.3,
    top_p: Annotated[
        float, typer.Option(help="Sample within this much probability.", rich_help_panel=SAMPLING)
    ] = 0.9,
    top_k: Annotated[
        int, typer.Option(help="Sample among this many tokens; 0 is all.", rich_help_panel=SAMPLING)
    ] = 0,
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1 discourages repeats.", rich_help_panel=SAMPLING)
    ] = 1.1,
    max_tokens: Annotated[
        int, typer.Option(help="The longest reply.", rich_help_panel=SAMPLING)
    ] = 1024,
    seed: Annotated[
        int | None, typer.Option(help="Makes sampling repeatable.", rich_help_panel=SAMPLING)
    ] = None,
) -> None:
    """Chat in the terminal, with /fork, /switch and /rewind. Piped input is one message a line."""
    options = {
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "repetition_penalty": repetition_penalty,
        "max_tokens": max_tokens,
        "seed": seed,
        "adapter": adapter,
    }
    with open_chat_engine(
        model,
        store=store,
        store_cache=store_cache,
        migrate=migrate,
        memory=memory,
        weights=weights,
        device=device,
        threads=threads,
        revision=revision,
    ) as engine:
        engine.model.prepare("", **options)  # Refuses a bad option before anything is typed.
        conversation = Conversation(engine, engine.session(session, system=system), options)
        if sys.stdin.isatty():
            _converse(conversation)
        else:
            _read_piped(conversation)


def _converse(conversation: Conversation) -> None:
    """A person can try again, so neither an error nor Ctrl-C ends the chat."""
    read = _line_reader()
    note("/help lists the commands. Ctrl-C undoes a turn in progress; Ctrl-D leaves.")
    conversation.recap()
    while not conversation.finished:
        try:
            print(file=sys.stderr)
            conversation.handle(read(printable(conversation.session.id)))
        except TenutoError as error:
            report(error)
        except KeyboardInterrupt:
            continue
        except EOFError:
            print(file=sys.stderr)
            return


def _read_piped(conversation: Conversation) -> None:
    """Later lines build on earlier ones, so the first error ends the run."""
    for line in _piped_lines():
        conversation.handle(line)
        if conversation.finished:
            return


def _piped_lines() -> Iterator[str]:
    import webencodings  # Here, so that --help does not wait for it.

    rest = ""
    try:
        pieces, _ = webencodings.iter_decode(sys.stdin.buffer, "utf-8", errors="strict")
        for piece in pieces:
            *lines, rest = re.split(r"[\r\n]", rest + piece)
            yield from lines
    except UnicodeDecodeError as error:
        raise InvalidInput(f"the input is not valid {error.encoding}; save it as UTF-8") from error
    yield rest


def _line_reader() -> Callable[[str], str]:
    """Prompts with a session's name and reads a line, with editing and history where possible."""
    if not sys.stdout.isatty():

        def read_plainly(name: str) -> str:  # input() would put its prompt among the replies.
            print(f"{name}> ", end="", file=sys.stderr, flush=True)
            return input()

        return read_plainly

    prompt = "{}> "
    with suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            # A pasted text of many lines is then one message.
            readline.parse_and_bind("set enable-bracketed-paste on")
            if out.color_system and not out.no_color:
                prompt = "\1\x1b[1;36m\2{}>\1\x1b[0m\2 "  # \1 and \2 enclose what has no width.
    return lambda name: input(prompt.format(name))
