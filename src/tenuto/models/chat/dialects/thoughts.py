"""Parts a streamed reply into its thought and the rest."""

from tenuto.models.chat.dialects.description import Stage, Thought
from tenuto.models.text.detokenize import could_begin_at

MAX_LEADING_SPACE = 8
"""A reply that begins with more white space is not waiting to think."""


class ThoughtParser:
    """A thought comes first or not at all, so an answer can speak of its markers."""

    def __init__(self, syntax: Thought, stage: Stage, *, goes_on: bool) -> None:
        self._syntax, self._stage = syntax, stage
        self._held = ""
        self._may_think = True
        """Some models think although their prompt has closed the thought."""
        self._space: str | None = "" if goes_on else None
        """What goes before more of the thought, if more comes. None until it has begun."""

    @property
    def is_over(self) -> bool:
        """Whether no more of a thought, nor of any header, can come."""
        return self._stage is Stage.ANSWER and not self._syntax.framing

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The thought and the answer that are now certain."""
        if self.is_over:
            return "", text
        self._held += text
        thought = answer = ""
        while self._held:
            before = self._stage, len(self._held)
            if self._stage is Stage.THOUGHT:
                thought += self._trimmed(self._section(last))
            elif self._stage is not Stage.ANSWER:
                self._read_header(last)
            elif self._syntax.framing:
                answer += self._section(last)
            else:
                answer, self._held = answer + self._held, ""
            if before == (self._stage, len(self._held)):
                break
        if last and self._stage is Stage.THOUGHT:  # It was cut short, and may be continued.
            thought += self._space or ""
        return thought, answer

    def _read_header(self, last: bool) -> None:
        syntax, rest = self._syntax, self._held.lstrip()
        opening = self._stage is Stage.OPENING and not syntax.framing
        markers = (syntax.open, *syntax.framing) if self._may_think else ()
        if opening and len(self._held) - len(rest) > MAX_LEADING_SPACE:
            self._stage = Stage.ANSWER
        elif not last and (not rest or any(rest != m and m.startswith(rest) for m in markers)):
            self._held = self._held if opening else rest
        elif marker := next(filter(rest.startswith, markers), None):
            self._held = rest.removeprefix(marker)
            self._stage = Stage.THOUGHT if marker == syntax.open else Stage.AFTER_THOUGHT
            if marker == syntax.open and self._space is not None:
                self._space = "\n\n"
        else:
            self._held, self._stage = self._held if opening else rest, Stage.ANSWER

    def _section(self, last: bool) -> str:
        text, closed, self._held = self._held.partition(self._syntax.close)
        if closed:
            self._stage, self._may_think = Stage.AFTER_THOUGHT, bool(self._syntax.framing)
        elif not last:
            safe = could_begin_at(text, [self._syntax.close])
            text, self._held = text[:safe], text[safe:]
        return text

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._space is None else self._space + text
        shown = text.rstrip()
        if text:
            self._space = text[len(shown) :]
        return shown
