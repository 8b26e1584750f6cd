"""`tenuto demo`: the main ideas, run for real. Every reply and figure comes from this run."""

from __future__ import annotations

import shlex
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

import tenuto
from tenuto.cli.loading import open_chat_engine
from tenuto.cli.terminal import out, printable

if TYPE_CHECKING:
    from tenuto import Engine, Reply, Session

Result = TypeVar("Result")

SYSTEM = (
    "You are the help desk of a public library. Visitors of every age come to you with questions "
    "about geography, science, history, art and everyday life. Many are in a hurry, and some are "
    "still learning English, so use plain words. Be friendly and be accurate. Do not make lists, "
    "do not ask questions back, and do not repeat yourself. Answer in one short sentence."
)
QUESTIONS = (
    "What is the capital of France?",
    "Who painted the Mona Lisa?",
    "Who wrote Hamlet?",
    "What is the largest ocean?",
    "How many legs has a spider?",
    "Who discovered gravity?",
    "Where is the Taj Mahal?",
    "What currency does Japan use?",
    "Which gas do plants take in?",
    "How many days are in a week?",
    "Where are the pyramids?",
    "What is the capital of Canada?",
)
FOLLOW_UPS = ("What river runs through it?", "What is its most famous museum?")
AFTER_RESUMING = "Which country is it in?"
GREEDY: dict[str, Any] = {"max_tokens": 40, "temperature": 0}
WIDTH = 100


def demo(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name, a folder or a GGUF file.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Run a crowd of chats, fork and rewind one, and resume it in a new engine."""
    with tempfile.TemporaryDirectory(prefix="tenuto-demo-") as store:
        with open_chat_engine(model, store=store, durability="suspend") as engine:
            chat = _crowd(engine)
            _rewind(chat, _fork(engine, chat))
            with chat.fork() as unbroken:
                expected = unbroken.send(AFTER_RESUMING, **GREEDY)
        # With no prefix cache, whatever the next turn reuses has come from the session's own state.
        with tenuto.Engine(engine.model, store=store, prefix_cache=False) as successor:
            _resume(successor, chat.id, expected)
    command = f"tenuto chat {printable(shlex.quote(model))}"
    out.print(Text.assemble("\nNow try: ", (command, "bold")), soft_wrap=True)


def _crowd(engine: Engine) -> Session:
    from tenuto.memory.budget import format_size

    _heading(f"1. {len(QUESTIONS)} chats under one system prompt, in one batch")
    with engine.session() as warm_up:
        warm_up.send("Hello.", max_tokens=2)
    chats = [engine.session(f"chat-{n}", system=SYSTEM) for n, _ in enumerate(QUESTIONS, 1)]
    turns = list(zip(chats, QUESTIONS, strict=True))
    replies, seconds = _timed(lambda: engine.send_all(turns, **GREEDY))
    _exchanges(zip(chats, QUESTIONS, replies, strict=True))

    written = sum(reply.usage.completion_tokens for reply in replies)
    prompts = sum(reply.usage.prompt_tokens for reply in replies)
    reused = sum(reply.usage.cached_tokens for reply in replies)
    apart, held = sum(chat.nbytes for chat in chats), engine.stats().resident_bytes
    _fact(
        f"{written / seconds:,.0f} tokens a second",
        f": {written:,} written in {seconds:.2f} s, reading the prompts included.",
    )
    _fact(f"{reused:,} of {prompts:,} prompt tokens shared", ", so never computed twice.")
    _fact(
        f"{format_size(max(apart - held, 0))} saved",
        f": the chats hold {format_size(held)}, and apart would take {format_size(apart)}.",
    )
    return chats[0]


def _fork(engine: Engine, chat: Session) -> Reply:
    from tenuto.memory.budget import format_size

    _heading(f"2. Fork {chat.id}, and ask each side something else")
    before = engine.stats().resident_bytes
    fork, seconds = _timed(lambda: chat.fork("fork"))
    added, size = engine.stats().resident_bytes - before, fork.nbytes
    replies = engine.send_all(zip((chat, fork), FOLLOW_UPS, strict=True), **GREEDY)
    _exchanges(zip((chat, fork), FOLLOW_UPS, replies, strict=True))
    _fact(
        f"Forked in {seconds * 1000:.2f} ms",
        f", copying {format_size(added)} of its {format_size(size)}.",
    )
    forks_reply: Reply = replies[1]
    return forks_reply


def _rewind(chat: Session, forks_reply: Reply) -> None:
    _heading(f"3. Rewind {chat.id} by a turn, and ask it the fork's question")
    _, seconds = _timed(chat.rewind)
    reply = chat.send(FOLLOW_UPS[1], **GREEDY)
    _exchanges([(chat, FOLLOW_UPS[1], reply)])
    _fact(f"Rewound in {seconds * 1000:.2f} ms", ".")
    _compare(reply, forks_reply, "the fork")


def _resume(engine: Engine, id: str, expected: Reply) -> None:
    _heading(f"4. Close the engine, and resume {id} from its store in a new one")
    chat = engine.session(id, create=False)
    reply = chat.send(AFTER_RESUMING, **GREEDY)
    _exchanges([(chat, AFTER_RESUMING, reply)])
    usage = reply.usage
    _fact(f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} prompt tokens", " came from disk.")
    _compare(reply, expected, "a copy that never stopped")


def _compare(reply: Reply, expected: Reply, other: str) -> None:
    if (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs):
        _fact("The same bits", f", tokens and logprobs, as {other}.")
    else:
        _fact("Not the same bits", f" as {other}.", style="bold red")


def _timed(action: Callable[[], Result]) -> tuple[Result, float]:
    began = time.perf_counter()
    return action(), time.perf_counter() - began


def _heading(text: str) -> None:
    out.print(f"\n{text}\n", style="bold", width=WIDTH)


def _exchanges(rows: Iterable[tuple[Session, str, Reply]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(style="cyan")
    table.add_column(overflow="fold")
    for chat, question, reply in rows:
        ending = " ..." if reply.finish_reason == "length" else ""
        table.add_row(chat.id, question, printable(" ".join(reply.text.split())) + ending)
    out.print(Padding(table, (0, 0, 1, 3), expand=False), width=WIDTH)


def _fact(figure: str, rest: str, style: str = "bold green") -> None:
    text = Text.assemble((figure, style), rest)
    out.print(Padding(text, (0, 0, 0, 3), expand=False), width=WIDTH)
