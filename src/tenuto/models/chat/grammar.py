"""Constrained decoding with llguidance, for `response_format` and for tool calls."""

from __future__ import annotations

import json
import re
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tenuto.errors import InvalidInput, import_extra
from tenuto.kernels.sampling import Mask
from tenuto.models.chat.options import Options
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.tools import CallSyntax, Tool, ToolTemplate

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# With free whitespace, a small model can pad its JSON until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def mask(self) -> Mask:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        _require_sound(self._matcher)
        return words[: -(-self._vocab_size // 32)]

    def accept(self, token: int) -> bool:
        """Says whether the reply is now complete."""
        self._matcher.consume_token(token)
        _require_sound(self._matcher)
        return self._matcher.is_stopped()


class Grammars:
    def __init__(self, tokenizer: ChatTokenizer, template: ToolTemplate, vocab_size: int) -> None:
        self._tokenizer, self._template, self._vocab_size = tokenizer, template, vocab_size
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def constraint(self, options: Options, tools: list[Tool]) -> Constraint | None:
        """Slow for a grammar that is new, and quick from then on."""
        strict = any(tool["function"].get("strict") for tool in tools)
        if not (strict or options.forces_call or options.response_format is not None):
            return None
        if options.ignore_eos:
            raise InvalidInput(
                "ignore_eos cannot go with response_format, strict tools or a forced call, "
                "which decide where the reply ends; leave it out"
            )
        matcher = self._compiled("\n".join(self._rules(options, tools)))
        return Constraint(matcher.deep_copy(), self._vocab_size)

    def clear(self) -> None:
        self._compiled.cache_clear()

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Takes up to a second to build, so it waits until it is needed."""
        make = import_extra("llguidance", "serve").LLTokenizer
        source, ends = self._tokenizer.to_json(), sorted(self._tokenizer.end_tokens)
        size = max(self._vocab_size, self._tokenizer.vocab_size)
        try:
            vocabulary: LLTokenizer = make(source, n_vocab=size, eos_token=ends or None)
        except ValueError as error:
            raise InvalidInput(f"llguidance cannot use this model's tokenizer: {error}") from error
        return vocabulary

    def _compile(self, lark: str) -> LLMatcher:
        llguidance = import_extra("llguidance", "serve")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher: LLMatcher = llguidance.LLMatcher(self.vocabulary, lark, log_level=0, limits=limits)
        _require_sound(matcher)
        return matcher

    def _rules(self, options: Options, tools: list[Tool]) -> list[str]:
        if not tools:
            return [f"start: {_json(options.response_format or {})}"]
        syntax = self._template.syntax
        functions = [tool["function"] for tool in tools]
        if isinstance(options.tool_choice, tuple):
            functions = [each for each in functions if each["name"] in options.tool_choice]
        marker = self._literal(syntax.marker)
        rest = " | ".join(self._after_marker(syntax, function) for function in functions)
        rules = [f"call: {marker} rest", f"rest: {rest}"]
        more = '("\\n" call)*' if options.parallel_tool_calls and syntax.opener else ""
        if options.forces_call:
            return ["start: call", *rules]
        if options.response_format is not None:
            return [f"start: call {more} | {_json(options.response_format)}", *rules]
        # Free text, until the marker. A special token cannot be mistaken for text.
        lead = f"lead: TEXT {marker}" if "<[" in marker else f"lead[lazy]: TEXT {marker}"
        return [f"start: TEXT | lead rest {more}", lead, r"TEXT: /(.|\n)*/", *rules]

    def _after_marker(self, syntax: CallSyntax, function: dict[str, Any]) -> str:
        schema = {"type": "object"} | function.get("parameters", {"properties": {}})
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            schema.setdefault("additionalProperties", False)
        head = self._literal(syntax.head(function["name"]).removeprefix(syntax.marker))
        tail = self._literal("}" + syntax.closer)
        return f"{head} {_json(schema, lenient=not function.get('strict'))} {tail}"

    def _literal(self, text: str) -> str:
        """In a grammar, text never matches a special token, so those go by their ids."""
        parts: list[str] = []
        for token in self._tokenizer.encode(text):
            if self.vocabulary.is_special_token(token):
                before, found, after = text.partition(self.vocabulary.decode_str([token]))
                if found:
                    parts, text = [*parts, *_lexemes(before), f"<[{token}]>"], after
        return " ".join([*parts, *_lexemes(text)])


def _lexemes(text: str) -> list[str]:
    """Cut where JSON is cut: the longest lexeme wins, and would shut out an answer in JSON."""
    return [json.dumps(part) for part in re.split(r'("[^"]*"|[{}])', text) if part]


def _json(schema: dict[str, Any], *, lenient: bool = False) -> str:
    """`lenient` lets through the keywords that llguidance cannot enforce."""
    settings = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps(schema | {'x-guidance': settings})}"


def _require_sound(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().strip().partition("\n")[0]
        raise InvalidInput(
            f"the schema in response_format or tools cannot be enforced ({reason:.300}); "
            "correct or simplify it"
        )
