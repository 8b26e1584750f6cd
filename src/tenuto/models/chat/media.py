"""What a chat does with content that is not text. This kind refuses it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tenuto.memory.window import Window
from tenuto.models.chat.messages import ReadMedia, refuse_media
from tenuto.models.chat.request import Request
from tenuto.models.chat.transcript import Transcript
from tenuto.models.text.forward import Embed
from tenuto.ops.migration import StoredState
from tenuto.ops.model import Turn
from tenuto.state import State
from tenuto.state.base import StateObject

if TYPE_CHECKING:
    from tenuto.models.chat.turn import ChatTurn


class Media:
    sees = False
    settings: tuple[str, ...] = ()

    def objects(self) -> dict[str, StateObject]:
        return {}

    def start(self, state: State, settings: Mapping[str, Any], window: Window | None) -> None:
        """Write its own `settings` into a new session."""

    def check(self, state: State) -> None:
        """Raise ValueError unless its objects are as it keeps them."""

    def migrate(self, state: State, stored: StoredState) -> None:
        """Take over the media of another model's session, whose messages `state` now has."""
        if stored.holds("images") or stored.holds("frames"):
            raise ValueError("it holds images, and this model takes only text")

    def reader(self, state: State | None = None) -> ReadMedia:
        """Reads the media of one request or, with a `state`, of a session's own messages."""
        return refuse_media

    def survey(self, messages: object, content: object) -> None:
        """Refuse a request whose media are past a limit, before any of them is decoded."""

    def growth(self, request: Request) -> tuple[int, int]:
        """How many tokens the request's media make, and how many bytes it takes besides."""
        return 0, 0

    def encode(self, turn: ChatTurn) -> Turn[None]:
        """Compute what the embeddings of the turn's transcript need."""
        yield from ()

    def show(self, turn: ChatTurn) -> Turn[Transcript]:
        """The messages of a prompt that is to be answered, perhaps with more media among them."""
        yield from ()
        return turn.transcript

    def embedder(self, state: State) -> Embed | None:
        return None

    def prune(self, state: State, transcript: Transcript) -> None:
        """Let go of what these messages do not name."""
