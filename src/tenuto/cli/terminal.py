"""Output in which users' and models' text stays text: no markup, no terminal escapes."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from tenuto import Reasoning, Reply

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SPACED_WORD = re.compile(r"\n|[^\S\n]*\S*")
_LONGEST_WORD = 24  # Some scripts have no spaces, and must stream all the same.

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Tabs and newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def wrapped(pieces: Iterable[str], width: int) -> Iterator[str]:
    """Streamed text, a word at a time, with lines broken between words."""
    column = 0
    for word in _words(pieces):
        size = cell_len(word.expandtabs())
        if word == "\n":
            column = 0
        elif column and column + size > width and word[0].isspace():
            column = cell_len(word.lstrip())
            word = "\n" + word.lstrip()
        else:
            column = (column + size - 1) % width + 1  # The terminal breaks what is too long.
        yield word


def _words(pieces: Iterable[str]) -> Iterator[str]:
    """Each newline, and each word with the spaces before it."""
    held = ""
    for piece in pieces:
        words = list(filter(None, _SPACED_WORD.findall(held + piece)))
        held = words.pop() if words and len(words[-1]) < _LONGEST_WORD else ""
        yield from words
    if held:
        yield held


def show_reply(events: Iterable["str | Reasoning"]) -> None:
    """A thought is dim, and goes to standard error."""
    for is_text, run in itertools.groupby(events, lambda event: isinstance(event, str)):
        pieces = (printable(each if isinstance(each, str) else each.text) for each in run)
        if is_text:
            for piece in wrapped(pieces, out.width) if sys.stdout.isatty() else pieces:
                print(piece, end="", flush=True)
        else:
            for piece in wrapped(pieces, err.width) if err.is_terminal else pieces:
                err.print(piece, end="", style="dim italic")
            err.print("\n")


def content_text(content: object) -> str:
    """A message's content, with a mark for each run of images."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return str(content or "")
    runs = itertools.groupby(content, lambda part: part.get("text"))
    return " ".join(
        f"[{count(len(list(parts)), 'image')}]" if text is None else str(text) * len(list(parts))
        for text, parts in runs
    )


def note(text: str) -> None:
    err.print(printable(text), style="dim", soft_wrap=not err.is_terminal)


def note_if_cut_off(reply: "Reply") -> None:
    if reply.finish_reason == "length":
        tokens = count(reply.usage.completion_tokens, "token")
        note(f"Cut off after {tokens}, by --max-tokens or the end of the context.")


def report(error: Exception) -> None:
    message = " ".join(printable(str(error)).splitlines())
    err.print(Text.assemble(("error: ", "bold red"), message))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
