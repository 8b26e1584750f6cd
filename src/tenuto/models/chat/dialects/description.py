"""What a dialect is. `$name`, `$id`, `$key` and `$text` stand for the parts that vary."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar, cast

from tenuto.models.chat.dialects.values import dumps

Data = TypeVar("Data")

OBJECT = '{"name"'
"""A head with this in it writes the whole call as one JSON object."""


class Stage(Enum):
    """Where a reply stands. Its prompt says where it begins."""

    OPENING = auto()
    """A thought may come, or the answer."""
    THOUGHT = auto()
    AFTER_THOUGHT = auto()
    ANSWER = auto()


class Thought(NamedTuple):
    open: str
    close: str
    empty: str
    """Ends a prompt whose reply is to do without a thought."""
    framing: tuple[str, ...] = ()
    """Parts of the headers of a reply that is a series of sections, each ended by `close`."""
    resume: str = ""
    """Begins each further section."""
    answer: str = ""
    """The header of the answer."""
    remark: str = "$text"
    """Text that goes before a call."""
    least_effort: str = "none"
    """The `reasoning_effort` that the template is given when there is to be no thought."""

    @property
    def opening(self) -> str:
        """What comes before a thought's first word."""
        with_newline = self.open + "\n"
        return with_newline if self.empty.startswith(with_newline) else self.open

    def stage_after(self, prompt: str) -> Stage:
        prompt = prompt.rstrip()
        if prompt.endswith(self.open):
            return Stage.THOUGHT
        closed = prompt.endswith(self.empty if self.framing else self.close)
        return Stage.AFTER_THOUGHT if closed else Stage.OPENING


class Pairs(NamedTuple):
    """Arguments that are written one by one, where other families write a JSON object."""

    key: str
    end: str = ""
    separator: str = ""
    quote: str = ""
    """With none, only the tool's schema tells a string from a number."""
    nests: bool = False
    """Whether objects inside a value are written as the arguments are, with sorted keys."""

    def write(self, arguments: dict[str, Any]) -> str:
        return self.separator.join(
            self.key.replace("$key", key) + self.spell(value) + self.end
            for key, value in arguments.items()
        )

    def spell(self, value: Any) -> str:
        is_python = self.quote == "'"
        if isinstance(value, str):
            return self.quote + (value.translate(_ESCAPES) if is_python else value) + self.quote
        if is_python and isinstance(value, bool | None):
            return str(value)
        return dumps(value)


_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n"})


class CallSyntax(NamedTuple):
    """A call is a head, its arguments, `tail` and `closer`."""

    markers: tuple[str, ...]
    """The texts from which a reply may be a call. A grammar knows only the first."""
    heads: tuple[str, ...]
    """We write the first."""
    tail: str = ""
    closer: str = ""
    """A reply may end without it."""
    pairs: Pairs | None = None
    between: str = ""
    before: str = ""
    after: str = ""
    """With these two, a reply's calls are one list."""
    handover: str = ""
    """What a model writes when it waits for results, which ends its turn."""

    def begin(self, head: str, name: str, id: str, arguments: dict[str, Any]) -> str:
        """A call up to its `tail`."""
        written = self.pairs.write(arguments) if self.pairs else dumps(arguments)
        return head.replace("$id", id).replace("$name", name) + written

    def write(self, calls: list[dict[str, Any]]) -> str:
        """Calls in OpenAI's shape, but with dictionaries for arguments."""
        written = (
            self.begin(self.heads[0], id=call["id"], **call["function"]) + self.tail + self.closer
            for call in calls
        )
        return self.before + self.between.join(written) + self.after


class Dialect(NamedTuple):
    thought: Thought
    calls: CallSyntax


def map_texts(change: Callable[[str], str], data: Data) -> Data:
    """A copy of a description or of JSON data, with each text in it changed, keys included."""
    changed: Any = data
    if isinstance(data, str):
        changed = change(data)
    elif isinstance(data, dict):
        changed = {change(key): map_texts(change, value) for key, value in data.items()}
    elif isinstance(data, list | tuple):
        changed = getattr(data, "_make", type(data))(map_texts(change, each) for each in data)
    return cast(Data, changed)
