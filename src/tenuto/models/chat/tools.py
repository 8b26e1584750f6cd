"""Tools: their definitions, their place in the prompt, and the calls in a reply."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from tenuto.errors import InvalidInput
from tenuto.models.chat.messages import Message, tool_call
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.text.detokenize import could_begin_at

Tool = dict[str, Any]

MAX_TOOLS = 128


class CallSyntax(NamedTuple):
    """A call is `opener`, `{"name": ..., "<arguments_key>": {...}}` and `closer`."""

    opener: str
    arguments_key: str
    closer: str

    @property
    def marker(self) -> str:
        """The text from which a reply may be a call."""
        return self.opener.strip() or '{"name"'

    def head(self, name: str) -> str:
        return f'{self.opener}{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: str) -> str:
        return f"{self.head(name)}{arguments}}}{self.closer}"


TAGGED = CallSyntax("<tool_call>\n", "arguments", "\n</tool_call>")
"""As Hermes and Qwen write calls."""
BARE = CallSyntax("", "parameters", "")
"""As Llama 3 does."""

_EXPLANATION = (
    "You can call these tools:\n{tools}\n\nTo call one, write:\n{example}\n"
    "Its result will come back between <tool_response> tags."
)


def as_json(value: object, name: str) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"{name} must be JSON data: {error}") from error


def parse_tools(given: object) -> list[Tool]:
    tools = as_json(given, "tools")
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise InvalidInput(f"tools must be a list of up to {MAX_TOOLS} tools")
    names = set()
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function}:
                function = {key: value for key, value in function.items() if value is not None}
                tools[index] = {"type": "function", "function": function}
            case _:
                shape = '{"type": "function", "function": {"name": ...}}'
                raise InvalidInput(f"tools[{index}] must be {shape}; no other kind is supported")
        if not re.fullmatch(r"[\w.:/-]{1,128}", name, re.ASCII) or name in names:
            raise InvalidInput(f"tools[{index}] needs a name of its own, of letters, digits and _-")
        if not isinstance(function.get("parameters", {}), dict):
            raise InvalidInput(f"the parameters of tools[{index}] must be a JSON schema")
        names.add(name)
    return tools


class ToolTemplate:
    """The chat template where it knows tools in a syntax that we can read back.

    Any other gets them spelt out in its system, assistant and user messages.
    """

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer

    @property
    def syntax(self) -> CallSyntax:
        return self._own_syntax or TAGGED

    def render(self, messages: list[Message], tools: list[Tool]) -> str:
        if not (tools or any("tool_calls" in m or m["role"] == "tool" for m in messages)):
            return self._tokenizer.render(messages)
        if self._own_syntax:
            text = self._tokenizer.render(list(map(_with_parsed_arguments, messages)), tools)
        else:
            text = self._tokenizer.render(_spell_out(messages, tools))
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        for name in {each["function"]["name"] for each in (*tools, *calls)}:
            if name not in text and json.dumps(name) not in text:
                raise InvalidInput(
                    f"the chat template leaves out the tool {name!r:.80}; use a model whose "
                    "template takes tools or a system message"
                )
        return text

    @cached_property
    def _own_syntax(self) -> CallSyntax | None:
        function = {"name": "probe", "description": "ProbeTool", "parameters": {"type": "object"}}
        call = tool_call("probe1234", "probe", '{"x": 1}')
        messages = [
            {"role": "user", "content": "?"},
            _with_parsed_arguments({"role": "assistant", "content": "", "tool_calls": [call]}),
            {"role": "tool", "tool_call_id": "probe1234", "content": "ProbeResult"},
        ]
        with suppress(InvalidInput):
            text = self._tokenizer.render(messages, [{"type": "function", "function": function}])
            for syntax in (TAGGED, BARE) if "ProbeTool" in text and "ProbeResult" in text else ():
                if syntax.write("probe", '{"x": 1}') in text:
                    return syntax
        return None


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI gives a call's arguments as text, but templates want a dictionary."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = dict(call["function"])
        with suppress(ValueError, RecursionError):
            function["arguments"] = as_json(json.loads(function["arguments"]), "arguments")
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls} if calls else message


def _spell_out(messages: list[Message], tools: list[Tool]) -> list[Message]:
    plain: list[Message] = []
    role_before = None
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            if role_before == "tool":  # Many templates insist that roles alternate.
                content = f"{plain.pop()['content']}\n{content}"
        calls = [TAGGED.write(**call["function"]) for call in message.get("tool_calls", ())]
        content = content + "\n".join(calls) if calls else content
        plain.append({"role": "user" if role == "tool" else role, "content": content})
        role_before = role
    if tools:
        explanation = _EXPLANATION.format(
            tools="\n".join(_describe(tool["function"]) for tool in tools),
            example=TAGGED.write("NAME", '{"PARAMETER": "VALUE"}'),
        )
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, explanation])})
    return plain


def _describe(function: dict[str, Any]) -> str:
    shown = {key: function[key] for key in ("name", "description", "parameters") if key in function}
    return json.dumps(shown, ensure_ascii=False)


class CallReader:
    """Holds a reply back from where a call may begin. What proves to be none is still text."""

    def __init__(self, syntax: CallSyntax, tools: list[Tool]) -> None:
        self._marker = syntax.marker
        self._names = {tool["function"]["name"] for tool in tools}
        opener, closer = re.escape(syntax.opener.strip()), re.escape(syntax.closer.strip())
        name = r'\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
        self._head = re.compile(rf"{opener}\s*{name}")
        self._tail = re.compile(rf"\s*\}}\s*(?:{closer}|$)\s*")
        self._held = ""
        self.calls: list[tuple[str, str]] = []
        """The name and arguments of each, after `flush`."""

    def push(self, text: str) -> str:
        """The text that is certainly no part of a call."""
        text = self._held + text
        at = text.find(self._marker)
        safe = at if at >= 0 else could_begin_at(text, [self._marker])
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, rest = "", self._held
        while head := self._head.search(rest):
            try:
                _, end = _JSON.raw_decode(rest, head.end())
                tail = self._tail.match(rest, end)
            except (ValueError, RecursionError):
                tail = None
            if tail and head[1] in self._names:
                self.calls.append((head[1], rest[head.end() : end]))
                text, rest = text + rest[: head.start()], rest[tail.end() :]
            else:
                text, rest = text + rest[: head.end()], rest[head.end() :]
        return text + rest


# This only checks and measures: `int` refuses NaN, and `str` takes an integer of any length.
_JSON = json.JSONDecoder(parse_constant=int, parse_int=str)
