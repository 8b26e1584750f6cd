"""The options of a chat turn."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from tenuto.errors import InvalidInput
from tenuto.models.chat.messages import parse_text
from tenuto.models.chat.tools import Tool, as_json, parse_tools
from tenuto.ops.model import refuse_unknown

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20

_Rule = tuple[type, Callable[[Any], bool], str]
_RULES: dict[str, _Rule] = {
    "max_tokens": (Integral, lambda n: n >= 1, "an integer from 1 up"),
    "temperature": (Real, lambda x: 0 <= x <= 100, "a number from 0 to 100"),
    "top_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "top_k": (Integral, lambda n: n >= -1, "an integer from 1 up, or 0 for no limit"),
    "seed": (Integral, lambda n: True, "an integer"),
    "ignore_eos": (bool, lambda flag: True, "True or False"),
    "presence_penalty": (Real, lambda x: -2 <= x <= 2, "a number from -2 to 2"),
    "frequency_penalty": (Real, lambda x: -2 <= x <= 2, "a number from -2 to 2"),
    "repetition_penalty": (Real, lambda x: 0.01 <= x <= 100, "a number from 0.01 to 100"),
    "cache_salt": (str, lambda text: True, "text"),
    "top_logprobs": (Integral, lambda n: 0 <= n <= MAX_TOP_LOGPROBS, "an integer from 0 to 20"),
    "parallel_tool_calls": (bool, lambda flag: True, "True or False"),
    "adapter_scale": (Real, lambda x: abs(x) < 1e6, "a number such as 1.0"),
    "idempotency_key": (str, lambda text: 0 < len(text) <= 255, "text of 1 to 255 characters"),
}


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    cache_salt: str = ""
    top_logprobs: int | None = None
    instructions: str | None = None
    """A system message that goes before all others, for this turn alone."""
    tools: list[Tool] | None = None
    """In place of the session's, for this turn."""
    tool_choice: str | tuple[str] = "auto"
    """Also "none", "required", or the name of one tool in a tuple."""
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    """As a JSON schema."""
    idempotency_key: str | None = None
    adapter: str | None = None
    """In place of the session's, for this turn."""
    adapter_scale: float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], vocab_size: int) -> Self:
        """None stands for an option's default."""
        refuse_unknown("option", given, [each.name for each in fields(cls)])
        options = {name: value for name, value in given.items() if value is not None}
        for name in options.keys() & _RULES.keys():
            _check(name, options[name], _RULES[name])
        options["stop"] = _parse_stop(options.get("stop", ()))
        options["logit_bias"] = _parse_bias(options.get("logit_bias", {}), vocab_size)
        for name, parse in _PARSERS.items():
            if name in options:
                options[name] = parse(options[name])
        return cls(**options)

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def offered_tools(self, of_session: list[Tool]) -> list[Tool]:
        tools = of_session if self.tools is None else self.tools
        if self.forces_call and not tools:
            raise InvalidInput("tool_choice asks for a call, but there are no tools; give some")
        names = [tool["function"]["name"] for tool in tools]
        if isinstance(self.tool_choice, tuple) and self.tool_choice[0] not in names:
            raise InvalidInput(
                f"tool_choice names {self.tool_choice[0]!r:.80}, but the tools are {names!r:.200}"
            )
        return [] if self.tool_choice == "none" else tools


def _check(name: str, value: Any, rule: _Rule) -> None:
    kind, allows, wanted = rule
    if not (
        isinstance(value, kind) and isinstance(value, bool) == (kind is bool) and allows(value)
    ):
        raise InvalidInput(f"{name} must be {wanted}, not {value!r:.80}")


def _parse_stop(stop: object) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        raise InvalidInput(f"stop must be a string or a list of up to {MAX_STOPS} strings")
    wanted = f"text of 1 to {MAX_STOP_LENGTH} characters"
    for each in stops:
        _check("stop", each, (str, lambda text: 0 < len(text) <= MAX_STOP_LENGTH, wanted))
    return tuple(stops)


def _parse_bias(bias: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InvalidInput("logit_bias must be a dictionary from token ids to numbers")
    is_token = (Integral, lambda n: 0 <= n < vocab_size, f"a token id below {vocab_size}")
    is_bias = (Real, lambda x: -100 <= x <= 100, "a number from -100 to 100")
    parsed = {}
    for key, value in bias.items():
        # JSON has only strings for keys.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key
        _check("each key of logit_bias", token, is_token)
        _check("each value of logit_bias", value, is_bias)
        parsed[int(token)] = float(value)
    return parsed


def _parse_choice(choice: object) -> str | tuple[str]:
    match choice:
        case str("auto" | "none" | "required"):
            return choice
        case {"type": "function", "function": {"name": str(name)}}:
            return (name,)
    raise InvalidInput(
        'tool_choice must be "auto", "none", "required" or '
        '{"type": "function", "function": {"name": ...}}'
    )


def _parse_format(response_format: object) -> dict[str, Any] | None:
    match as_json(response_format, "response_format"):
        case {"type": "text"}:
            return None
        case {"type": "json_object", **rest} if not rest:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InvalidInput(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}'
    )


def _parse_adapter(adapter: object) -> str:
    if isinstance(adapter, os.PathLike):
        return str(os.path.abspath(adapter))  # noqa: PTH100 (any kind of path)
    _check("adapter", adapter, (str, bool, "a name or a folder"))
    return str(adapter)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "adapter": _parse_adapter,
    "adapter_scale": float,
    "instructions": lambda text: parse_text(text, "instructions"),
    "tools": parse_tools,
    "tool_choice": _parse_choice,
    "response_format": _parse_format,
}
