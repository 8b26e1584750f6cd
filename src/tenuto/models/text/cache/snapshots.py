"""A session's recurrent state at its latest token, and at a few earlier ones.

The next turn's prompt is rendered from messages, so it can differ from the tokens that were run:

    ... prompt ... | reply ................................ |
              ^ anchor                     ^ recent         ^ latest

A stop string or a trimmed space changes only the very end, and `recent` serves. A reply that is
tokenised otherwise, or loses its reasoning, goes back to an anchor.
"""

from tenuto.models.text.cache.slots import SlotPool
from tenuto.state import FixedState, LatentBuffer, PagePool, State
from tenuto.state.base import StateObject
from tenuto.state.blob import Blob

KEPT_ANCHORS = 3
"""One for each turn. A template may rewrite several, such as a run of tool calls."""
RECENT_STRIDE = 32


class LatestState(FixedState):
    """It also knows where new states come from."""

    def __init__(self, pool: PagePool) -> None:
        super().__init__()
        self.slots = SlotPool.of(pool)


def snapshot_objects(pool: PagePool) -> dict[str, StateObject]:
    latest = LatestState(pool)
    return {"recurrent": latest, "checkpoints": LatentBuffer(), "positions": FixedState()}


def stored_positions(state: State) -> list[int]:
    """Raises ValueError unless the objects agree with each other."""
    record = state.positions.view() or {"layout": "", "origin": None, "all": [], "anchors": []}
    positions: list[int] = record["all"]
    if not (
        all(type(each) is int and each > 0 for each in (*positions, *record["anchors"]))
        and isinstance(record["layout"], str)
        and isinstance(record["origin"], str | None)
        and positions == sorted(set(positions))
        and (len(state.checkpoints), len(state.recurrent)) == (len(positions[1:]), bool(positions))
    ):
        raise ValueError("its positions do not describe its recurrent state")
    return positions


class RecurrentSnapshots:
    """A turn's view of them. Its state has none from a `go_back` until the next `write`."""

    def __init__(self, state: State, layout: str) -> None:
        self._state, self._layout = state, layout
        self._blobs: dict[int, Blob] = {}
        """By how many tokens each has seen, in order."""
        self._anchors: list[int] = []
        self._start = 0
        """Where the last `go_back` ended. The session most likely holds that state anyway."""
        self.is_frugal = False
        """Whether to keep only the latest."""
        self.origin: str | None = None
        """The namespace in which they were all computed; only that one may share them."""
        if (record := state.positions.view()) and record["layout"] == layout:
            blobs = state.checkpoints.freeze().chunks + state.recurrent.freeze().chunks
            self._blobs = dict(zip(record["all"], blobs, strict=True))
            self._anchors, self.origin = record["anchors"], record["origin"]

    @property
    def position(self) -> int:
        return max(self._blobs, default=0)

    @property
    def latest(self) -> Blob | None:
        return self._blobs.get(self.position)

    def at(self, position: int) -> Blob | None:
        return self._blobs.get(position)

    def go_back(self, limit: int) -> int:
        """Drop what has seen more than `limit` tokens, and give the position that is left."""
        self._blobs = {at: blob for at, blob in self._blobs.items() if at <= limit}
        self._start = self.position
        self._thin()
        # A preemption comes here when memory has run out, so nothing may be allocated.
        for holder in (self._state.recurrent, self._state.checkpoints, self._state.positions):
            holder.allocate()
        return self._start

    def keep_anchor(self, position: int) -> None:
        """Keep the state at `position`, now or when it is reached."""
        earlier = [each for each in self._anchors if each in self._blobs and each != position]
        self._anchors = [*earlier, position][-KEPT_ANCHORS:] if position else []

    def advance(self, position: int, state: Blob) -> None:
        self._blobs[position] = state
        self._thin(self._start)

    def write(self) -> None:
        self._thin()
        state = self._state
        positions: list[int] | None = None
        record = {"layout": self._layout, "origin": self.origin, "anchors": self._anchors}
        while positions != list(self._blobs):  # Making room for the record may preempt this turn.
            positions = list(self._blobs)
            state.positions.commit(record | {"all": positions})
        state.recurrent.allocate(self.latest)
        state.checkpoints.allocate()
        state.checkpoints.extend(list(self._blobs.values())[:-1])

    def _thin(self, *also: int) -> None:
        position, after = self.position, max(self._anchors, default=0)
        strides = [p for p in self._blobs if after < p < position and p % RECENT_STRIDE == 0]
        kept = {position} if self.is_frugal else {*self._anchors, *strides[-1:], position, *also}
        self._blobs = {at: blob for at, blob in self._blobs.items() if at in kept}
