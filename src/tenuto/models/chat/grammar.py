"""Constrained decoding with llguidance, for `response_format` and for tool calls."""

from __future__ import annotations

from functools import cached_property, lru_cache
from math import ceil
from typing import TYPE_CHECKING

import numpy as np

from tenuto.errors import InvalidInput, import_extra
from tenuto.kernels.sampling import Mask
from tenuto.models.chat.dialects.description import Stage
from tenuto.models.chat.dialects.rules import Rules
from tenuto.models.chat.options import Options
from tenuto.models.chat.template import ChatTemplate
from tenuto.models.chat.tools import Tool

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def mask(self) -> Mask:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        _require_sound(self._matcher)
        return words[: ceil(self._vocab_size / 32)]

    def accept(self, token: int) -> bool:
        """Says whether the reply is now complete."""
        self._matcher.consume_token(token)
        _require_sound(self._matcher)
        return self._matcher.is_stopped()

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._vocab_size)


class Grammars:
    def __init__(self, template: ChatTemplate, vocab_size: int) -> None:
        self.template, self._vocab_size = template, vocab_size
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def constraint(
        self, options: Options, tools: list[Tool], stage: Stage = Stage.OPENING, begun: str = ""
    ) -> Constraint | None:
        """For a reply that goes on from `begun`. Slow only for a grammar that is new."""
        strict = any(tool["function"].get("strict") for tool in tools)
        if not (strict or options.forces_call or options.response_format is not None):
            return None
        if options.ignore_eos:
            raise InvalidInput(
                "ignore_eos cannot go with response_format, strict tools or a forced call, "
                "which decide where the reply ends; leave it out"
            )
        matcher = self._compiled(self._lark(options, tools, stage)).deep_copy()
        if begun and options.response_format is not None and not options.forces_call:
            tokens = self.vocabulary.tokenize_str(begun)
            if matcher.try_consume_tokens(tokens) < len(tokens):
                raise InvalidInput(
                    f"the message to continue, {begun!r:.80}, cannot begin a reply in "
                    "response_format; correct it, or leave one of them out"
                )
        return Constraint(matcher, self._vocab_size)

    def clear(self) -> None:
        self._compiled.cache_clear()

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Takes up to a second to build, so it waits until it is needed."""
        make = import_extra("llguidance", "serve").LLTokenizer
        template, tokenizer = self.template, self.template.tokenizer
        source = tokenizer.to_json(
            special={*template.marks.tokens.values(), *template.ending.tokens}
        )
        size, ends = max(self._vocab_size, tokenizer.vocab_size), sorted(template.ending.tokens)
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

    def _lark(self, options: Options, tools: list[Tool], stage: Stage) -> str:
        template = self.template
        if stage is Stage.OPENING and not template.reasons:
            stage = Stage.ANSWER
        rules = Rules(template.marks, template.ending.tokens, stage)
        functions = [tool["function"] for tool in tools]
        if isinstance(options.tool_choice, tuple):
            functions = [each for each in functions if each["name"] in options.tool_choice]
        several = options.parallel_tool_calls
        if functions and options.forces_call:
            return rules.lark(rules.calls(functions, several=False))
        if functions and options.response_format is None:
            return rules.lark(rules.text_or_calls(functions, several=several))
        answers = [rules.calls(functions, several=several)] if functions else []
        return rules.lark(*answers, rules.formatted(options.response_format or {}))


def _require_sound(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().strip().partition("\n")[0]
        raise InvalidInput(
            f"the schema in response_format or tools cannot be enforced ({reason:.300}); "
            "correct or simplify it"
        )
