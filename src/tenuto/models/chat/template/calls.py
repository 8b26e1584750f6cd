"""Tools, calls and thoughts in the form that a template reads, or spelt out if it reads none."""

import json
import re
from contextlib import suppress
from itertools import groupby
from typing import Any

from tenuto.identity import digest
from tenuto.models.chat.dialects.description import CallSyntax, Dialect
from tenuto.models.chat.dialects.families import HERMES, LFM, PHI
from tenuto.models.chat.dialects.values import dumps
from tenuto.models.chat.messages import Message, opening, tool_call
from tenuto.models.chat.template.history import as_user, merged
from tenuto.models.chat.template.quirks import Quirks
from tenuto.models.chat.tools import Tool, as_json

_EXPLANATION = (
    "You can call these tools:\n{tools}\n\nTo call one, write:\n{example}\n"
    "Its result will come back between <tool_response> tags."
)
_NUMBER = "\ud802"
"""Goes round a number in a call's name, which says what text belongs before that call."""


def with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI gives a call's arguments as any text, but templates want a dictionary."""
    name, text = call["function"]["name"], call["function"]["arguments"]
    arguments: Any = text
    with suppress(ValueError, RecursionError):
        arguments = as_json(json.loads(text.strip() or "{}", strict=False), "arguments")
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {"arguments": arguments}
    return tool_call(call["id"], name, arguments)


def spelt_out(
    messages: list[Message], tools: list[Tool], syntax: CallSyntax
) -> tuple[list[Message], list[Tool]]:
    """For a template that writes no calls. LFM2's shows tools and results, and Phi-4's tools."""
    plain: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool" and syntax is HERMES:
            plain.append(as_user(list(run)))
        elif role == "tool" and syntax is PHI:
            plain += (result | {"role": "tool_response"} for result in run)
        else:
            plain += (_with_calls_in_content(m, syntax) if "tool_calls" in m else m for m in run)
    if not tools or syntax is LFM:
        return plain, tools
    described = [_describe(tool["function"]) for tool in tools]
    if syntax is PHI:
        own = {"role": "system", "content": "", "tools": f"[{', '.join(described)}]"}
    else:
        example = syntax.write([tool_call("", "NAME", {"PARAMETER": "VALUE"})])
        text = _EXPLANATION.format(tools="\n".join(described), example=example)
        own = {"role": "system", "content": text}
    count = len(opening(plain))
    return [merged([*plain[:count], own]), *plain[count:]], []


def _with_calls_in_content(message: Message, syntax: CallSyntax) -> Message:
    message = dict(message)
    if message["content"][-1:].strip() and not syntax.before:
        message["content"] += "\n"
    message["content"] += syntax.write(message.pop("tool_calls"))
    return message


def _describe(function: dict[str, Any]) -> str:
    shown = {key: function[key] for key in ("name", "description", "parameters") if key in function}
    return dumps(shown)


def simplified(tools: list[Tool]) -> list[Tool]:
    """gpt-oss's template fails on a tool with no description, and on a default that is not text."""

    def without_defaults(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(without_defaults, part))
        if not isinstance(part, dict):
            return part
        fails = "default" in part and (part.get("enum") or part.get("oneOf"))
        return {k: without_defaults(v) for k, v in part.items() if not (fails and k == "default")}

    return [t | {"function": {"description": ""} | without_defaults(t["function"])} for t in tools]


class Replies:
    """Prepares the replies and results of one prompt for a template, and then mends its text."""

    def __init__(self, dialect: Dialect, quirks: Quirks) -> None:
        self._dialect, self._quirks = dialect, quirks
        self._remarks: dict[str, str] = {}
        """The texts before calls, which the template would drop or put in another place."""

    def prepared(self, message: Message) -> Message:
        message, quirks = dict(message), self._quirks
        calls = message.get("tool_calls", [])
        if quirks.short_ids and "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        if quirks.short_ids and calls:
            calls = message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in calls]
        if quirks.no_text_before_calls and calls and message["content"]:
            number, function = str(len(self._remarks)), calls[0]["function"]
            self._remarks[number], message["content"] = message["content"], ""
            function = function | {"name": _NUMBER + number + _NUMBER + function["name"]}
            message["tool_calls"] = [calls[0] | {"function": function}, *calls[1:]]
        if thought := message.get("reasoning_content"):
            message["thinking"] = thought
        if thought and quirks.thought_in_parts:
            text = {"type": "text", "text": message["content"]}
            message["content"] = [{"type": "thinking", "thinking": thought}, text]
        return message

    def mended(self, text: str) -> str:
        """With the text before each call where the model wrote it."""
        thought, syntax = self._dialect
        *pieces, last = text.split(_NUMBER)
        mended = []
        for before, number in zip(pieces[::2], pieces[1::2], strict=True):
            if number in self._remarks:  # The name may come again, beside its result.
                at = len(before.rpartition(syntax.markers[0])[0].rstrip(" "))
                remark = thought.remark.replace("$text", self._remarks.pop(number))
                before = before[:at] + remark + before[at:]
            mended.append(before)
        return "".join([*mended, last])


def _short_id(id: str) -> str:
    return id if re.fullmatch("[A-Za-z0-9]{9}", id) else digest(ascii(id)).hex()[:9]
