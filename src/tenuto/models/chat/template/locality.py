"""Finds out whether a template writes a chat's end the same with its middle left out."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

from tenuto.errors import InvalidInput
from tenuto.models.chat.messages import Message, tool_call
from tenuto.models.chat.template.quirks import PROBE_TOOL
from tenuto.models.chat.tools import Tool

MAX_COUNT = 500
"""A template with a larger number in its code might count further than we try."""

_CODE = re.compile(r"\{[%{].*?[%}]\}", re.DOTALL)
_STRING = re.compile(r"""'(?:\\.|[^'\\])*'|(?:"(?:\\.|[^"\\])*")""", re.DOTALL)


def left_out(whole: str, excerpt: str) -> range:
    """The first stretch of `whole` whose loss makes `excerpt`. Empty if there is none."""
    start = bisect_left(range(len(excerpt)), True, key=lambda at: whole.endswith(excerpt[at:]))
    stop = start + len(whole) - len(excerpt)
    return range(start, stop) if whole.startswith(excerpt[:start]) else range(0)


def ignores_middle(source: str, render: Callable[[list[Message], list[Tool]], str]) -> bool:
    """Whether the messages in the middle add the same text, and no more, whatever follows them.

    The middle that is tried has every kind of message, and outnumbers any number in the template.
    """
    code = _STRING.sub("", "".join(_CODE.findall(source)))
    count = max(map(int, re.findall(r"\b\d{1,18}\b", code)), default=0)
    if count > MAX_COUNT:
        return False
    head = [_said("system", "Head"), _said("user", "Head"), _said("assistant", "Head")]
    middle, tail = _exchanges("Middle"), _exchanges("Tail")
    times = 2 * count // len(middle) + 2  # Some of its messages may be merged.
    ends = [end for end, each in enumerate(tail, 1) if each["role"] in ("user", "tool")]

    def added(middle: list[Message], end: int, tools: list[Tool]) -> Counter[str]:
        """As counts of characters, since where it seems to begin depends on the text around it."""
        whole = render(head + middle + tail[:end], tools)
        stretch = left_out(whole, render(head + tail[:end], tools))
        return Counter(whole[stretch.start : stretch.stop]) if stretch else Counter()

    try:
        for tools in ([], [PROBE_TOOL]):
            once = added(middle, ends[0], tools)
            if not once or any(added(middle, end, tools) != once for end in ends[1:]):
                return False
            repeated = Counter({character: n * times for character, n in once.items()})
            if added(middle * times, ends[-1], tools) != repeated:
                return False
    except InvalidInput:
        return False
    return True


def _exchanges(name: str) -> list[Message]:
    """From a question to an answer. One question is the same in each."""
    calls = [tool_call(f"{name}{number}", "probe", '{"x": 1}') for number in range(2)]
    return [
        _said("user", name),
        _said("assistant", name) | {"reasoning_content": name, "tool_calls": calls},
        *(_said("tool", name) | {"tool_call_id": call["id"]} for call in calls),
        _said("assistant", name) | {"reasoning_content": name},
        _said("system", name),
        _said("user", name),
        _said("assistant", name),
        _said("user", "Again"),
        _said("assistant", name),
    ]


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": f"{text} {role}"}
