"""From messages to the tokens that the whole template gives, at the cost of what a turn adds.

A tokenizer never joins text across a special token. So some of a prompt's are kept as anchors,
and a later prompt whose text agrees up to one of them is tokenised only from there.
"""

from array import array
from collections.abc import Callable
from datetime import date
from typing import Any, NamedTuple, Self

import numpy as np
from blake3 import blake3

from tenuto.identity import digest
from tenuto.models.chat.gaps import Gaps
from tenuto.models.chat.messages import Message, unlabelled
from tenuto.models.chat.template import ChatTemplate
from tenuto.models.chat.template.locality import left_out
from tenuto.models.chat.tools import Tool
from tenuto.models.chat.transcript import Transcript

ANCHOR_RANKS = (256, 64, 32, 16, 8, 4, 3, 2, 1)
"""Which special tokens, from the end. A template may rewrite all since the last question."""
_MOST_TOKENS_PER_CHARACTER = 4
"""With images there can be more, and then fewer anchors are found."""


class Anchor(NamedTuple):
    characters: int
    tokens: int
    """How many of each come before a special token."""
    digest: str
    """Of those characters and that token."""


class Encoded(NamedTuple):
    tokens: "array[int]"
    anchors: tuple[Anchor, ...] = ()
    gaps: Gaps = Gaps()
    """The messages that are left out of the text in which the anchors lie."""

    @classmethod
    def read(cls, tokens: "array[int]", note: Any) -> Self:
        anchors = tuple(Anchor(*each) for each in note.get("anchors", ()))
        if any(list(map(type, each)) != [int, int, str] or min(each[:2]) < 0 for each in anchors):
            raise ValueError("its anchors are malformed")
        return cls(tokens, anchors, Gaps(*(range(*each) for each in note.get("gaps", ()))))

    @property
    def note(self) -> dict[str, Any]:
        anchors = [list(each) for each in self.anchors if each.tokens < len(self.tokens)]
        gaps = [[gap.start, gap.stop] for gap in self.gaps]
        return {"anchors": anchors, "gaps": gaps} if anchors else {}


class Prompter(NamedTuple):
    template: ChatTemplate
    system: list[Message]
    """Goes before a transcript's messages."""
    tools: list[Tool]
    variables: dict[str, Any]
    today: date | None
    check: Callable[[list[str]], None] | None = None
    """May refuse texts before they are tokenised."""
    unfinished: bool = False
    """Whether the prompt ends inside the last message."""

    def render(self, messages: list[Message]) -> str:
        render = self.template.render_unfinished if self.unfinished else self.template.render
        shown = [*self.system, *map(unlabelled, messages)]
        return render(shown, self.tools, self.variables, self.today)

    def extend(self, before: Encoded, transcript: Transcript) -> Encoded | None:
        """None if the prompt differs from the one `before` ahead of all its anchors."""
        if not before.anchors or not before.gaps.hold_for(transcript):
            return None
        text = self.render(before.gaps.excerpt(transcript))
        found = self._anchors(text, [each[:2] for each in before.anchors])
        kept = [each for each, held in zip(found, before.anchors, strict=True) if each == held]
        if not kept or kept[-1].tokens > len(before.tokens):
            return None
        last, tokens = kept[-1], before.tokens[: kept[-1].tokens]
        tokens.extend(self._tokenise(text[last.characters :]))
        return self._anchored(transcript, text, tokens, before.gaps, kept[0].characters)

    def encode(self, transcript: Transcript) -> Encoded:
        text = self.render(transcript.read())
        return self._anchored(transcript, text, array("q", self._tokenise(text)), Gaps(), 0)

    def _tokenise(self, text: str) -> list[int]:
        if self.check:
            self.check([text])
        return self.template.tokenizer.encode(text)

    def _anchored(
        self, transcript: Transcript, text: str, tokens: "array[int]", gaps: Gaps, start: int
    ) -> Encoded:
        """From `start` on, the text is that of the last tokens."""
        if gaps.can_grow(transcript) and self._allows_gaps() and (wider := gaps.wider(transcript)):
            shorter = self.render(wider.excerpt(transcript))
            if gone := left_out(text, shorter):
                text, gaps, start = shorter, wider, max(gone.start, start - len(gone))
        places = self._last_boundaries(text, start, tokens)
        ranks = sorted({len(places), *ANCHOR_RANKS}, reverse=True)
        chosen = [places[-rank] for rank in ranks if 0 < rank <= len(places)]
        return Encoded(tokens, tuple(self._anchors(text, chosen)), gaps)

    def _last_boundaries(
        self, text: str, start: int, tokens: "array[int]"
    ) -> list[tuple[int, int]]:
        """The places of special tokens in the text, each with its place in the tokens."""
        found = self.template.boundaries.pattern.finditer(text, start)
        characters = [each.start() for each in found][-ANCHOR_RANKS[0] :]
        first = max(len(tokens) - _MOST_TOKENS_PER_CHARACTER * (len(text) - start), 0)
        ids = np.frombuffer(tokens, np.int64)[first:, None]
        counts = (np.flatnonzero((ids == self.template.boundaries.tokens).any(1)) + first).tolist()
        return list(zip(reversed(characters), reversed(counts), strict=False))[::-1]

    def _anchors(self, text: str, places: list[tuple[int, int]]) -> list[Anchor]:
        hasher = blake3(digest((str(self.tools), str(self.variables), self.template.source)))
        anchors, done = [], 0
        for at, tokens in places:
            special = self.template.boundaries.pattern.match(text, at)
            end = special.end() if special else at
            hasher.update(text[done:end].encode(errors="surrogatepass"))
            anchors.append(Anchor(at, tokens, hasher.hexdigest(12)))
            done = end
        return anchors

    def _allows_gaps(self) -> bool:
        """A number among the variables may be one that the template counts messages up to."""
        return int not in map(type, self.variables.values()) and self.template.ignores_middle
