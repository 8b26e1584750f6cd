"""What a line typed into `tenuto chat` does."""

from __future__ import annotations

import itertools
import textwrap
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tenuto.cli.terminal import content_text, count, note, note_if_cut_off, show_reply
from tenuto.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from tenuto import Engine, Reply, Session

HELP = """\
/fork [ID]    copy this session and go on in the copy
/switch [ID]  go to another session, or list them
/rewind [N]   undo the last turn, or the last N
/stats        show the last reply's speed, and memory
/help         show this
/quit         leave, as Ctrl-D does
//TEXT        send a message that starts with a slash"""


class Conversation:
    """Replies go to standard output, and everything else to standard error."""

    def __init__(self, engine: Engine, session: Session, options: dict[str, Any]) -> None:
        self.session = session
        self.finished = False
        self._engine = engine
        self._options = options
        self._last_speed: str | None = None
        self._commands: dict[str, Callable[[str], None]] = {
            "/fork": self._fork,
            "/switch": self._switch,
            "/rewind": self._rewind,
            "/stats": self._stats,
            "/help": lambda _: note(HELP),
            "/quit": self._quit,
        }

    def handle(self, line: str) -> None:
        if line.startswith("/") and not line.startswith("//"):
            name, _, argument = line.strip().partition(" ")
            if name not in self._commands:
                raise InvalidInput(
                    f"there is no command {name!r:.80}; see /help, or start with // to send it"
                )
            self._commands[name](argument.strip())
        elif line.strip():
            self._send(line.removeprefix("/"))

    def recap(self) -> None:
        """Show where the session stands, if it has a past."""
        if self.session.turns:
            note(f"{self.session.id} is at turn {self.session.turns}:")
            for message in self.session.messages[-2:]:
                text = textwrap.shorten(content_text(message["content"]), 200, placeholder=" ...")
                note(f"  {message['role']}: {text}")

    def _send(self, text: str) -> None:
        turns, began = self.session.turns, time.perf_counter()
        first = None
        try:
            with self.session.stream(text, **self._options) as stream:
                events = stream.events()
                first_event = next(events, "")
                first = time.perf_counter()
                show_reply(itertools.chain([first_event], events))
        except KeyboardInterrupt:
            if self.session.turns > turns:  # It arrived just as the turn was committing.
                self.session.rewind(to=turns)
            note(f"\nUndone: {self.session.id} is still at turn {turns}.")
            raise
        except Exception:
            if first:
                print(flush=True)
            raise
        print(flush=True)
        self._last_speed = _describe_speed(stream.reply, began, first)
        note_if_cut_off(stream.reply)

    def _fork(self, id: str) -> None:
        parent = self.session
        if not id:
            taken = {each.id for each in self._engine.sessions()}
            names = (f"fork-{number}" for number in itertools.count(1))
            id = next(name for name in names if name not in taken)
        self.session = parent.fork(id)
        note(f"Forked {id} from {parent.id} at turn {parent.turns}; /switch {parent.id} goes back.")

    def _switch(self, id: str) -> None:
        if not id:
            for each in self._engine.sessions():
                mark = "*" if each.id == self.session.id else " "
                origin = f", from {each.parent} at turn {each.forked_at}" if each.parent else ""
                note(f"{mark} {each.id}: {count(each.turns, 'turn')}{origin}")
            return
        try:
            self.session = self._engine.session(id, create=False)
        except NotFound as error:
            raise NotFound(f"{error}; /switch alone lists them, and /fork makes one") from error
        self.recap()

    def _rewind(self, turns: str) -> None:
        try:
            number = int(turns or 1)
        except ValueError:
            raise InvalidInput(f"/rewind takes a number of turns, not {turns!r:.80}") from None
        self.session.rewind(number)
        if not self.session.turns:
            note(f"{self.session.id} is back at its start.")
        self.recap()

    def _stats(self, _: str) -> None:
        from tenuto.memory.budget import format_size

        session, stats = self.session, self._engine.stats()
        if self._last_speed:
            note(f"last reply  {self._last_speed}")
        size = format_size(session.nbytes)
        note(f"session     {session.id}: {count(session.turns, 'turn')}, {size} in memory")
        note(
            f"engine      {format_size(stats.resident_bytes)} of {format_size(stats.budget_bytes)}"
            f" held by {count(stats.resident_sessions, 'session')}, shared bytes counted once"
        )

    def _quit(self, _: str) -> None:
        self.finished = True


def _describe_speed(reply: Reply, began: float, first: float) -> str:
    usage, ended = reply.usage, time.perf_counter()
    parts = [count(usage.completion_tokens, "token")]
    if usage.completion_tokens > 1:
        rate = (usage.completion_tokens - 1) / (ended - first)
        parts.append(f"{rate:,.0f} a second, the first after {(first - began) * 1000:,.0f} ms")
    prompt = f"{usage.cached_tokens:,} of {count(usage.prompt_tokens, 'prompt token')} reused"
    return f"{', '.join(parts)}; {prompt}"
