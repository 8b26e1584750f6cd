"""The options of a chat turn."""

import logging
import os
import secrets
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tenuto.errors import InvalidInput
from tenuto.identity import digest
from tenuto.kernels.sampling import SamplingParams
from tenuto.models.chat.messages import parse_text
from tenuto.models.chat.tools import Tool, as_json, parse_tools
from tenuto.ops.model import refuse_unknown

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20

_FROM_CHECKPOINT = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}

_log = logging.getLogger("tenuto.models")


def _from_numpy(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _as_tuple(value: object) -> object:
    if isinstance(value, Set):
        return tuple(sorted(value, key=repr))  # A receipt hashes them in order.
    return (value,) if isinstance(value, str) else tuple(value) if type(value) is list else value


def _from_digits(key: object) -> object:
    """JSON has only strings for keys."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key


def _from_path(value: Any) -> object:
    return os.path.abspath(value) if isinstance(value, os.PathLike) else value  # noqa: PTH100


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


def _parse_prediction(prediction: object) -> str:
    match prediction:
        case {"type": "content", "content": content}:
            return parse_text(content, "prediction")
    return parse_text(prediction, "prediction")


def _parse_variables(given: object) -> dict[str, Any]:
    variables = as_json(given, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise InvalidInput("chat_template_kwargs must be a dictionary of the template's variables")
    if ours := sorted(_OUR_VARIABLES & variables.keys()):
        raise InvalidInput(f"chat_template_kwargs cannot set {ours[0]}; leave it out")
    return variables


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Integer = Annotated[int, BeforeValidator(_from_numpy)]
Number = Annotated[int | float, BeforeValidator(_from_numpy)]
"""It keeps its type, since stored receipts hash 0 and 0.0 apart."""
TokenId = Annotated[Integer, Field(ge=0), BeforeValidator(_from_digits)]
Bias = Annotated[float, Field(ge=-100, le=100), BeforeValidator(_from_numpy)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Options(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    max_tokens: Integer | None = Field(default=None, ge=0)
    min_tokens: Integer = Field(default=0, ge=0)
    temperature: Number = Field(default=1.0, ge=0, le=100)
    top_p: Number = Field(default=1.0, ge=0, le=1)
    top_k: Integer = Field(default=0, ge=-1)
    min_p: Number = Field(default=0.0, ge=0, le=1)
    seed: Integer | None = None
    stop: Annotated[tuple[Stop, ...], Field(max_length=MAX_STOPS), BeforeValidator(_as_tuple)] = ()
    stop_token_ids: Annotated[
        tuple[TokenId, ...], Field(max_length=MAX_STOPS), BeforeValidator(_as_tuple)
    ] = ()
    ignore_eos: bool = False
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: Number = Field(default=1.0, ge=0.01, le=100)
    logit_bias: Mapping[TokenId, Bias] = {}
    cache_salt: str = ""
    top_logprobs: Integer | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    priority: Integer = Field(default=0, ge=-(2**31), lt=2**31)
    continue_final_message: bool = False
    truncate_to: Integer | None = Field(default=None, ge=1)
    """The oldest messages stay out of a prompt that would have more tokens than this."""
    label: str | None = Field(default=None, max_length=255)
    """For the reply's message."""
    instructions: Annotated[
        str | None, BeforeValidator(lambda text: parse_text(text, "instructions"))
    ] = None
    """A system message that goes before all others, for this turn alone."""
    tools: Annotated[list[Tool] | None, BeforeValidator(parse_tools)] = None
    """In place of the session's, for this turn."""
    tool_choice: Annotated[str | tuple[str], BeforeValidator(_parse_choice)] = "auto"
    """Also "none", "required", or the name of one tool in a tuple."""
    parallel_tool_calls: bool = True
    response_format: Annotated[dict[str, Any] | None, BeforeValidator(_parse_format)] = None
    """As a JSON schema."""
    prediction: Annotated[str, BeforeValidator(_parse_prediction)] = ""
    """Text that the reply may repeat. It changes nothing but the speed."""
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_parse_variables)] = {}
    idempotency_key: str | None = Field(default=None, min_length=1, max_length=255)
    adapter: Annotated[str | None, Field(min_length=1), BeforeValidator(_from_path)] = None
    """In place of the session's, for this turn."""
    adapter_scale: Annotated[float | None, Field(gt=-1e6, lt=1e6), BeforeValidator(_from_numpy)] = (
        None
    )

    @classmethod
    def parse(cls, given: Mapping[str, Any], vocab_size: int) -> Self:
        """None stands for an option's default."""
        refuse_unknown("option", given, cls.model_fields)
        try:
            options = cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            raise _refusal(error) from None
        for name in ("logit_bias", "stop_token_ids"):
            if max(getattr(options, name), default=0) >= vocab_size:
                raise InvalidInput(f"{name} must have token ids below {vocab_size}")
        if options.max_tokens is not None and options.min_tokens > options.max_tokens:
            raise InvalidInput(f"min_tokens must be at most max_tokens, {options.max_tokens}")
        return options

    def over(self, defaults: Mapping[str, Any]) -> Self:
        """With these values for the options that were not given."""
        unset = {name: defaults[name] for name in defaults.keys() - self.model_fields_set}
        return self.model_copy(update=unset) if unset else self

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

    def sampling(self, max_tokens: int, end_tokens: Set[int]) -> SamplingParams:
        seed = secrets.token_bytes(8) if self.seed is None else digest(self.seed)[:8]
        ends = () if self.ignore_eos else end_tokens
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            stop_token_ids=frozenset((*self.stop_token_ids, *ends)),
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            seed=int.from_bytes(seed) >> 1,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            top_logprobs=self.top_logprobs or 0,
        )


def sampling_defaults(config: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """The options that a checkpoint's makers recommend in that file."""
    defaults = {}
    for name in _FROM_CHECKPOINT:
        if (value := config.get(name)) is not None:
            try:
                defaults[name] = getattr(Options.parse({name: value}, vocab_size=1), name)
            except InvalidInput as error:
                _log.warning("Passing over a default in %s: %s.", file, error)
    return defaults


def _refusal(error: ValidationError) -> InvalidInput:
    last = error.errors()[-1]
    if isinstance(cause := last.get("ctx", {}).get("error"), InvalidInput):
        return cause
    rule = last["msg"].partition(" should ")[2] or f"be valid ({last['msg']})"
    return InvalidInput(f"{last['loc'][0]} must {rule}, not {last['input']!r:.80}")
