"""A connection's items, and the session that is kept in step with them."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tenuto.engine.aio import AsyncSession
from tenuto.errors import Conflict, InvalidInput
from tenuto.models.chat.messages import Message
from tenuto.serve.http.errors import Refusal, invalid, to_json
from tenuto.serve.realtime.items import MAX_ITEMS, Item, messages_of

FULL = 3 / 4
"""The share of a limit at which a conversation that may lose items does so."""
REPLY_TOKENS = 4096
"""A context with this much left is not full, whatever the share."""


class Conversation:
    """The items are the truth. After an edit the session goes back to a turn that agrees."""

    def __init__(self, session: AsyncSession, start: AsyncSession, max_bytes: int) -> None:
        self.session = session
        self.start = start
        """A fork of the session as the connection found it."""
        self.items: list[Item] = []
        self._by_id: dict[str, Item] = {}
        self._sizes: dict[str, int] = {}
        self.max_bytes = max_bytes
        self.tokens = 0
        """Its length after the last response, unless an item has been removed since."""
        self._held: list[Message] = []
        """The messages that the session has gained since."""
        self._ends = [0]
        """How many it had after each of its turns."""

    def find(self, id: str, param: str = "item_id") -> Item:
        if id in self._by_id:
            return self._by_id[id]
        raise Refusal(404, "item_not_found", f"there is no item {id!r:.80}", param=param)

    def before(self, item: Item) -> str | None:
        index = self.items.index(item)
        return self.items[index - 1].id if index else None

    def require_room(self, item: Item | None = None) -> None:
        if item and item.id in self._by_id:
            raise invalid(f"there is an item {item.id!r} already; give another id", "item")
        size = sum(self._sizes.values()) + (len(to_json(item.fields)) if item else 0)
        if len(self.items) >= MAX_ITEMS or size > self.max_bytes:
            limits = f"{MAX_ITEMS:,} items and {self.max_bytes // 2**20} MiB"
            raise Refusal(413, "too_large", f"a conversation holds {limits}; delete some items")

    def is_full(self, max_context: int) -> bool:
        """Whether the next answer could be cut short, or the next question refused."""
        return (
            self.tokens > max(FULL * max_context, max_context - REPLY_TOKENS)
            or len(self.items) > FULL * MAX_ITEMS
            or sum(self._sizes.values()) > FULL * self.max_bytes
        )

    def add(self, item: Item, after: str | None = None) -> None:
        index = 0 if after == "root" else len(self.items)
        if after not in (None, "root"):
            index = self.items.index(self.find(str(after), "previous_item_id")) + 1
        self.items.insert(index, item)
        self._by_id[item.id], self._sizes[item.id] = item, len(to_json(item.fields))

    def remove(self, item: Item) -> None:
        self.items.remove(item)
        del self._by_id[item.id], self._sizes[item.id]
        self.tokens = 0

    def messages(self, without: Collection[Item] = ()) -> list[Message]:
        return messages_of(item for item in self.items if item not in without)

    def older_half(self, without: Collection[Item]) -> list[Item]:
        """What to leave out of a prompt that is too long. The rest begins with a question."""
        items = [item for item in self.items if item not in without and item.role != "system"]
        questions = [index for index, item in enumerate(items) if index and item.is_question]
        return items[: questions[len(questions) // 2]] if questions else []

    async def catch_up(self, wanted: list[Message], options: dict[str, Any]) -> list[Message]:
        """Take back what the session holds beyond `wanted`, and give what it still lacks."""
        self._require_ours()
        if wanted[: len(self._held)] != self._held:
            await self._rewrite(wanted, options)
        return wanted[len(self._held) :]

    async def save(self, options: dict[str, Any]) -> None:
        """Make the session hold just what the items say."""
        while (wanted := self.messages()) != self._held:
            await self._rewrite(wanted, options)

    def took_turn(self, messages: list[Message]) -> None:
        self._held += messages
        self._ends.append(len(self._held))

    async def _rewrite(self, wanted: list[Message], options: dict[str, Any]) -> None:
        """On a fork, so that the session changes whole or not at all."""
        self._require_ours()
        agreed = 0
        for ours, theirs in zip(self._held, wanted, strict=False):
            if ours != theirs:
                break
            agreed += 1
        ends, fork = [end for end in self._ends if end <= agreed], None
        with suppress(InvalidInput):  # The session may no longer keep that turn.
            fork = await self.session.fork(at=self.start.turns + len(ends) - 1)
        if fork is None:
            ends, fork = [0], await self.start.fork()
        async with fork:
            if rest := wanted[ends[-1] :]:
                await fork.append(rest, **options)
                ends.append(len(wanted))
            self._require_ours()
            await self.session.adopt(fork)
        self._held, self._ends = list(wanted), ends

    def _require_ours(self) -> None:
        if self.session.turns != self.start.turns + len(self._ends) - 1:
            raise Conflict(
                f"session {self.session.id!r} was changed by another client; connect again to go "
                "on from there"
            )
