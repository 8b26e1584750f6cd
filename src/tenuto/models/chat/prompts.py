"""From messages to the tokens that the whole template gives, at the cost of what a turn adds.

A tokenizer never joins text across a special token. So a prompt's last few are kept as anchors,
and a later prompt whose text agrees up to one of them is tokenised only from there.
"""

from array import array
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Self

from blake3 import blake3

from tenuto.identity import digest
from tenuto.models.chat.locality import writes_messages_apart
from tenuto.models.chat.messages import Message
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.transcript import Transcript

Render = Callable[[list[Message]], str]

NEW_ANCHORS = 3
"""For each prompt. A template may open a reply otherwise than it later writes it."""
KEPT_ANCHORS = 9
EXCERPT_MESSAGES = 8
"""How many to render at each end of a chat, if the template allows leaving the rest out."""


class Anchor(NamedTuple):
    characters: int
    tokens: int
    """How many of each come before a special token."""
    digest: str
    """Of those characters and that token."""


class Encoded(NamedTuple):
    tokens: "array[int]"
    anchors: tuple[Anchor, ...] = ()
    gap: range = range(0)
    """The messages that are left out of the text in which the anchors lie."""

    @classmethod
    def read(cls, tokens: "array[int]", note: Any) -> Self:
        anchors = tuple(Anchor(*each) for each in note.get("anchors", ()))
        if any(list(map(type, each)) != [int, int, str] or min(each[:2]) < 0 for each in anchors):
            raise ValueError("its anchors are malformed")
        return cls(tokens, anchors, range(*note.get("gap", (0, 0))))

    @property
    def note(self) -> dict[str, Any]:
        anchors = [list(each) for each in self.anchors if each.tokens < len(self.tokens)]
        return {"anchors": anchors, "gap": [self.gap.start, self.gap.stop]} if anchors else {}


class Prompter(NamedTuple):
    tokenizer: ChatTokenizer
    render: Render
    salt: object
    """Covers all that `render` depends on but the messages and the template."""

    def extend(self, before: Encoded, transcript: Transcript) -> Encoded | None:
        """None if the prompt differs from the one `before` ahead of all its anchors."""
        if not before.anchors or before.gap.stop >= transcript.length:
            return None
        text = self._excerpt(transcript, before.gap)
        found = self._anchors(text, [each[:2] for each in before.anchors])
        kept = [each for each, held in zip(found, before.anchors, strict=True) if each == held]
        if not kept or kept[-1].tokens > len(before.tokens):
            return None
        return self._encode(transcript, text, before.gap, kept, before.tokens[: kept[-1].tokens])

    def encode(self, transcript: Transcript) -> Encoded:
        return self._encode(transcript, self.render(transcript.read()), range(0), [], array("q"))

    def _encode(
        self,
        transcript: Transcript,
        text: str,
        gap: range,
        kept: list[Anchor],
        tokens: "array[int]",
    ) -> Encoded:
        """`tokens` are those before the last of the anchors that are `kept`."""
        start = kept[-1].characters if kept else 0
        places = [each[:2] for each in kept]
        for begin, end in pairwise([start, *self._last_boundaries(text, start), len(text)]):
            if begin > start:
                places.append((begin, len(tokens)))
            tokens.extend(self.tokenizer.encode(text[begin:end]))
        places = places[-KEPT_ANCHORS:]
        if places and (wider := self._wider_gap(transcript, gap)):
            shorter = self._excerpt(transcript, wider)
            shift = len(text) - len(shorter)
            places = [(at - shift, count) for at, count in places if shorter.endswith(text[at:])]
            text, gap = shorter, wider
        return Encoded(tokens, tuple(self._anchors(text, places)), gap)

    def _last_boundaries(self, text: str, start: int) -> list[int]:
        found, end = list[int](), len(text)
        for _ in range(NEW_ANCHORS):
            places = (text.rfind(each, start + 1, end) for each in self.tokenizer.boundaries)
            if (end := max(places, default=-1)) < 0:
                break
            found.insert(0, end)
        return found

    def _anchors(self, text: str, places: list[tuple[int, int]]) -> list[Anchor]:
        hasher = blake3(digest((self.salt, self.tokenizer.template)))
        anchors, done = [], 0
        for at, tokens in places:
            special = next((s for s in self.tokenizer.boundaries if text.startswith(s, at)), "")
            hasher.update(text[done : at + len(special)].encode(errors="surrogatepass"))
            anchors.append(Anchor(at, tokens, hasher.hexdigest(12)))
            done = at + len(special)
        return anchors

    def _excerpt(self, transcript: Transcript, gap: range) -> str:
        return self.render(transcript.read(0, gap.start) + transcript.read(gap.stop))

    def _wider_gap(self, transcript: Transcript, gap: range) -> range | None:
        """It runs from one question to another, so that the roles on either side still follow."""
        latest = transcript.length - EXCERPT_MESSAGES
        if latest - max(gap.stop, EXCERPT_MESSAGES) < EXCERPT_MESSAGES:
            return None
        if not writes_messages_apart(self.tokenizer.template):
            return None
        start = gap.start or _question(transcript, 2)
        stop = _question(transcript, latest - 2)
        return range(start, stop) if start and stop else None


def _question(transcript: Transcript, first: int) -> int | None:
    """The place of a user's message that follows a reply, among a few from `first` on."""
    roles = [each["role"] for each in transcript.read(first - 1, first + EXCERPT_MESSAGES - 2)]
    pairs = enumerate(pairwise(roles), first)
    return next((at for at, pair in pairs if pair == ("assistant", "user")), None)
