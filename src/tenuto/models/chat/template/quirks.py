"""What a chat template can take, learnt by rendering a few small conversations."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tenuto.errors import InvalidInput
from tenuto.models.chat.dialects.description import CallSyntax
from tenuto.models.chat.dialects.families import CALLS, MISTRAL_THINK
from tenuto.models.chat.messages import Message, tool_call
from tenuto.models.chat.tools import Tool

Render = Callable[[list[Message], list[Tool], dict[str, Any]], str]


class Quirks(NamedTuple):
    """Each is a way in which a template refuses a conversation, or leaves part of it out."""

    no_system: bool
    system_needs_user_last: bool
    one_system: bool
    no_later_system: bool
    needs_user: bool
    user_first: bool
    alternates: bool
    no_empty_reply: bool
    thought_in_parts: bool
    one_call: bool
    short_ids: bool
    no_text_before_calls: bool
    repeats_tools: bool
    """Before each message that equals the last question."""
    no_references: bool
    """It does not show what a tool's parameter refers to."""
    no_keyword_names: bool
    """It does not show a parameter that has a name such as `description`."""


class Probe:
    def __init__(self, render: Render) -> None:
        self._render = render
        self.call_syntax = self._call_syntax()
        """How the template writes calls, if it shows tools and results and we know its way."""

    def quirks(self, *, with_tools: bool) -> Quirks:
        """Some templates are stricter when they have tools to show."""
        tools = [PROBE_TOOL] if with_tools else []

        def text(*messages: Message) -> str:
            return self._text(list(messages), tools)

        def loses(*messages: Message) -> bool:
            # Many templates rewrite replies, so only the others are looked for.
            wanted = [each["content"] for each in messages if each["role"] != "assistant"]
            shown = text(*messages)
            return not shown or not all(map(shown.__contains__, wanted))

        system, other = _said("system"), _said("system", 2)
        user, later, reply = _said("user"), _said("user", 2), _said("assistant")
        start = [] if (no_system := loses(system, user)) else [system]
        thinker = reply | {"reasoning_content": "ProbeThought", "thinking": "ProbeThought"}
        parts = reply | {"content": [{"type": "thinking", "thinking": "ProbeThought"}]}
        calls = self.call_syntax is not None
        asks, result = _calling(1), _result(1)
        remark = text(user, asks | {"content": "ProbeRemark"}, result, reply, later)
        declared = self._text([user], [_SCHEMA_TOOL]) if with_tools and calls else ""
        return Quirks(
            no_system=no_system,
            system_needs_user_last=not no_system and loses(system, user, reply),
            one_system=no_system or loses(system, other, user),
            no_later_system=no_system or loses(system, user, reply, other, later),
            needs_user=loses(*start or [reply]),
            user_first=loses(*start, reply, user)
            or (calls and "probe_1" not in text(*start, asks, result, reply, user)),
            alternates=loses(user, later) or loses(user, reply, reply, later),
            no_empty_reply=loses(user, reply | {"content": ""}, later),
            thought_in_parts="ProbeThought" not in text(user, thinker)
            and f"{MISTRAL_THINK.open}ProbeThought" in text(user, parts),
            one_call=calls and "probe_2" not in text(user, _calling(1, 2), result, _result(2)),
            short_ids=calls and loses(user, _calling(100), _result(100)),
            no_text_before_calls=calls and not re.search("(?s)ProbeRemark.*probe_1", remark),
            repeats_tools=text(user, reply, user).count("ProbeTool") > 1,
            no_references=bool(declared) and "ProbeTarget" not in declared,
            no_keyword_names=bool(declared) and "ProbeNamed" not in declared,
        )

    def question(self) -> str:
        return self._text([_said("user")], [])

    def after_reply(self) -> tuple[str, str]:
        """What follows a reply at a chat's end, and what comes between it and the next question."""
        user, reply, later = _said("user"), _said("assistant"), _said("user", 2)
        alone = self._text([user, reply], [], add_generation_prompt=False)
        before, asked, _ = self._text([user, reply, later], []).partition(later["content"])
        between = before.partition(reply["content"])[2] if asked else ""
        return alone.partition(reply["content"])[2], between

    def _call_syntax(self) -> CallSyntax | None:
        text = self._text([_said("user"), _calling(1), _result(1)], [PROBE_TOOL])
        if "ProbeTool" not in text or "ProbeResult1" not in text:
            return None
        written = [
            (syntax.before + syntax.begin(head, "probe_1", "probe0001", {"x": 1}), syntax)
            for syntax in CALLS
            for head in syntax.heads
        ]
        exact = (syntax for call, syntax in written if call in text)
        spaced = (syntax for call, syntax in written if _unspaced(call) in _unspaced(text))
        return next(exact, None) or next(spaced, None)

    def _text(self, messages: list[Message], tools: list[Tool], **variables: Any) -> str:
        try:
            return self._render(messages, tools, variables)
        except InvalidInput:
            return ""


_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "ProbeTool", "parameters": _PARAMETERS},
}
_SCHEMA = {
    "type": "object",
    "properties": {
        "description": {"type": "string", "description": "ProbeNamed"},
        "x": {"$ref": "#/$defs/X"},
    },
    "$defs": {"X": {"type": "string", "enum": ["ProbeTarget"]}},
}
_SCHEMA_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "ProbeTool", "parameters": _SCHEMA},
}


def _said(role: str, number: int = 1) -> Message:
    return {"role": role, "content": f"Probe{role}{number}"}


def _calling(*numbers: int) -> Message:
    calls = [tool_call(_id(number), f"probe_{number}", {"x": 1}) for number in numbers]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int) -> Message:
    return {"role": "tool", "tool_call_id": _id(number), "content": f"ProbeResult{number}"}


def _id(number: int) -> str:
    return f"probe000{number}"


def _unspaced(text: str) -> str:
    return "".join(text.split())
