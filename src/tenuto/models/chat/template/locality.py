"""Finds out whether a template writes a chat's end the same with its middle left out."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Protocol

from tenuto.errors import InvalidInput
from tenuto.models.chat.messages import Message, tool_call
from tenuto.models.chat.template.quirks import PROBE_TOOL
from tenuto.models.chat.tools import Tool

Messages = list[Message]


class Render(Protocol):
    def __call__(self, messages: Messages, tools: list[Tool]) -> str: ...


MAX_COUNT = 500
"""A template with a larger number in its code might count further than we try."""

_CODE = re.compile(r"\{[%{].*?[%}]\}", re.DOTALL)
_STRING = re.compile(r"""'(?:\\.|[^'\\])*'|(?:"(?:\\.|[^"\\])*")""", re.DOTALL)


def left_out(whole: str, excerpt: str) -> range:
    """The first stretch of `whole` whose loss makes `excerpt`. Empty if there is none."""
    start = bisect_left(range(len(excerpt)), True, key=lambda at: whole.endswith(excerpt[at:]))
    stop = start + len(whole) - len(excerpt)
    return range(start, stop) if whole.startswith(excerpt[:start]) else range(0)


def ignores_middle(source: str, render: Render) -> bool:
    """Whether the messages in the middle add the same text, and no more, whatever follows them.

    Both kinds of `Gaps` are tried, also with more messages than any number in the template.
    """
    code = _STRING.sub("", "".join(_CODE.findall(source)))
    count = max(map(int, re.findall(r"\b\d{1,18}\b", code)), default=0)
    head = [_said("system", "Head"), _said("user", "Head")]
    earlier = (
        head,
        _step("Middle") + _exchanges("Middle"),
        _exchanges("Tail") + _exchanges("Last")[:2],
    )
    steps = head + _step("Head"), _step("Middle"), _step("Tail") + _step("Last")
    try:
        return count <= MAX_COUNT and all(
            _adds_the_same(partial(render, tools=tools), *chat, count)
            for chat in (earlier, steps)
            for tools in ([], [PROBE_TOOL])
        )
    except InvalidInput:
        return False


def _adds_the_same(
    render: Callable[[Messages], str], head: Messages, middle: Messages, tail: Messages, count: int
) -> bool:
    def added(times: int, end: int) -> Counter[str]:
        """As counts of characters, since where it seems to begin depends on the text around it."""
        whole = render(head + middle * times + tail[:end])
        stretch = left_out(whole, render(head + tail[:end]))
        return Counter(whole[stretch.start : stretch.stop]) if stretch else Counter()

    first, *ends = (end for end, each in enumerate(tail, 1) if each["role"] in ("user", "tool"))
    once = added(1, first)
    if not once or any(added(1, end) != once for end in ends):
        return False
    times = 2 * count // len(middle) + 2  # Some of its messages may be merged.
    return added(times, first) == Counter({each: n * times for each, n in once.items()})


def _exchanges(name: str) -> Messages:
    """From an answer to the results of calls. One question is the same in each."""
    again = [_said("user", "Again"), _answer(name), _said("system", name)]
    return [
        _answer(name),
        *again,
        _said("user", name),
        _answer(name),
        _said("user", "Again"),
        *_step(name),
    ]


def _step(name: str) -> Messages:
    calls = [tool_call(f"{name}{number}", "probe", '{"x": 1}') for number in range(2)]
    results = [_said("tool", name) | {"tool_call_id": call["id"]} for call in calls]
    return [_answer(name) | {"tool_calls": calls}, *results]


def _answer(name: str) -> Message:
    return _said("assistant", name) | {"reasoning_content": name}


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": f"{text} {role}"}
