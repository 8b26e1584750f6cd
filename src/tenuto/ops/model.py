"""What a model tells the engine: its state, and its turn as a generator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tenuto.errors import InvalidInput
from tenuto.ops.fingerprint import CODE, WEIGHTS, fingerprint
from tenuto.ops.migration import StoredState, copy_inputs
from tenuto.state import CacheGroup, PagePool, State

Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])

Turn = Generator[Any, Any, Result]
"""Yields work and gets its result; yields anything else as output; returns the reply.

An output's `yield` gives False once the reader has asked the turn to stop. `yield None` asks
that without saying anything.
"""


@dataclass(frozen=True)
class WaitForReader:
    """Yielded to wait for the reader. Gives how many outputs were read before the end or a stop."""


@dataclass(frozen=True)
class SideEvent:
    """An output that `stream.events()` gives as `event`, and plain iteration passes over."""

    event: Any


@dataclass(frozen=True)
class Receive:
    """Yielded to wait for `stream.send`. Gives what was sent, or None once no more will come."""

    wait: bool = True
    """If False, it also gives None, at once, while nothing has been sent."""


@dataclass(frozen=True)
class Commit:
    """An output that, once it is read, makes the state as it is now a turn of the history."""

    output: Any


class Model(ABC):
    """Weights and behaviour. All that belongs to a session lives in its `State`."""

    cache_groups: tuple[CacheGroup, ...] = ()
    """The attention layers that the engine's page pool must serve."""
    cache_device: str = "cpu"
    """Where that pool is: "cpu" or "cuda:N"."""
    buffers_on_device: bool = False
    """Whether its other state there can fill the budget too, and so needs room beside the pool."""
    step_tokens: int = 256
    """How much work one step may batch, in the units of each work's `cost`."""
    run_ahead: int = 0
    """How many outputs a turn may make before they are read. Above 0, it must end by yielding
    `WaitForReader`, and keep only what that says was read."""
    arithmetic: str = ""
    """The kernels and device. Results are reused only where this agrees; snapshots ignore it."""
    store_cache: bool = True
    """Whether what is `derived` is worth writing, where the engine's option does not say."""

    @property
    def identity(self) -> Mapping[str, str]:
        """What stored state depends on, by name. State stored under another is refused."""
        return {"model": type(self).__qualname__, **fingerprint(self)}

    def was_identified_as(self, identity: Mapping[str, str], /) -> bool:
        """Whether state stored under another identity is this model's own, cache and all."""
        # Release 0.1.0 knew a model only by its name.
        return identity == {k: v for k, v in self.identity.items() if k not in (CODE, WEIGHTS)}

    def migrates_from(self, identity: Mapping[str, str], /) -> bool:
        """Whether that was this model with another kind of cache, whose sessions always move."""
        return False

    @abstractmethod
    def new_state(self, pool: PagePool) -> State:
        """Declare the objects that every session has."""

    def start(self, state: Any, /, **settings: Any) -> None:
        """Write the JSON settings of a new session into its state."""
        refuse_unknown("session setting", settings, ())

    def check_state(self, state: Any, /) -> None:  # noqa: B027 (optional)
        """Raise ValueError if state from a store or a snapshot is not what `turn` can rely on."""

    def derived(self, state: Any, /) -> Collection[str]:
        """The objects that `turn` could rebuild from the rest, should it find them all empty."""
        return ()

    def migrate(self, state: Any, stored: StoredState, /) -> None:
        """Fill a new session's state from another model's, or raise ValueError to refuse it."""
        copy_inputs(stored, state, self.derived, same_weights=stored.changed == {CODE})

    def erase_caches(self, among: Callable[[bytes], bool], /) -> None:  # noqa: B027 (optional)
        """Drop what the model itself has cached of a tenant's input. `among` knows its keys."""

    def prepare(self, content: Any, /, **options: Any) -> Any:
        """Check the arguments of `send`, on the caller's thread. `turn` gets the result."""
        refuse_unknown("option", options, ())
        return content

    def turn_bytes(self, request: Any, /) -> int:
        """About how much the turn adds to the state at its peak. Turns wait until that fits."""
        return 0

    def headroom_bytes(self, request: Any, settings: Mapping[str, Any], /) -> int:
        """How much more than `turn_bytes` to wait for, in a session with these settings."""
        return 0

    def priority(self, request: Any, /) -> int:
        """Turns with a lower number are admitted and run first. Equal ones get equal shares."""
        return 0

    @abstractmethod
    def turn(self, state: Any, request: Any, /) -> Turn[Any]:
        """Act on a working copy of the state, which returning publishes and raising discards."""


def verb(method: Method) -> Method:
    """Make `method(self, state, ...)` a method of every session, run as a turn.

    It may be a generator like `turn`, and `session.method.stream(...)` reads its outputs. If it
    changes nothing, it is not counted as a turn.
    """
    method.is_verb = True  # type: ignore[attr-defined]
    return method


def prepared_by(prepare: Callable[..., Any]) -> Callable[[Method], Method]:
    """Give a verb a `prepare` of its own. `turn_bytes` and the verb get what that returns."""

    def mark(method: Method) -> Method:
        method.prepare = prepare  # type: ignore[attr-defined]
        return method

    return mark


def refuse_unknown(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Raise InvalidInput for a name that is not known. `what` is "option", for example."""
    known = sorted(known)
    if unknown := sorted(set(given).difference(known)):
        takes = ", ".join(known) or "none"
        raise InvalidInput(f"unknown {what} {unknown[0]!r}; this model takes {takes}")
