"""Makes a prompt of any conversation, with a model's own chat template."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.models.chat.dialects import families
from tenuto.models.chat.dialects.description import Stage
from tenuto.models.chat.dialects.markers import Marks
from tenuto.models.chat.messages import Message
from tenuto.models.chat.template import history
from tenuto.models.chat.template.calls import Replies, simplified, spelt_out
from tenuto.models.chat.template.ending import find_ending
from tenuto.models.chat.template.escaping import Escaper
from tenuto.models.chat.template.locality import ignores_middle
from tenuto.models.chat.template.parameters import DISGUISE, with_plain_parameters
from tenuto.models.chat.template.quirks import Probe
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.tools import Tool

_END_LENGTH = 64
"""So many of a prompt's last characters, or tokens, show whether it opens or closes a thought."""
_END_OF_PROMPT = "\udfff"
"""A lone surrogate, which no message can hold."""
_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
"""Templates know three."""


class ChatTemplate:
    """`source` is in place of the tokenizer's own template, as an adapter's may be."""

    def __init__(self, tokenizer: ChatTokenizer, source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.source = source = source or tokenizer.template
        self.shows_date = "strftime_now" in source
        self.boundaries = tokenizer.boundaries(source)
        probe = Probe(self._raw)
        self._writes_calls = probe.call_syntax is not None
        self._quirks = [probe.quirks(with_tools=with_tools) for with_tools in (False, True)]
        self.dialect = dialect = families.dialect_of(source, probe.call_syntax)
        self.marks = Marks(dialect, tokenizer.added_tokens, tokenizer.decode)
        opens_thought = dialect.thought.stage_after(probe.question()) is Stage.THOUGHT
        self.reasons = opens_thought or dialect.thought.close in source
        """Whether the template knows of thoughts. One that opens a reply is read in any case."""
        self._escaper = Escaper(tokenizer, source, dialect, opens_thought=opens_thought)
        controls = self._escaper.control_tokens
        self.ending = find_ending(tokenizer, probe, controls, dialect.calls.handover)

    @cached_property
    def ignores_middle(self) -> bool:
        return ignores_middle(self.source, self.render)

    def variables(self, effort: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """What is `given` overrides what follows from the `effort`."""
        if effort is None:
            return dict(given)
        thinks = effort != "none"
        level = _EFFORTS.get(effort, effort) if thinks else self.dialect.thought.least_effort
        return {"enable_thinking": thinks, "reasoning_effort": level, **given}

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: Mapping[str, Any] = {},
        today: date | None = None,
    ) -> str:
        """The prompt for a reply. Only the template's own control tokens are spelt whole in it."""
        try:
            messages = list(map(self._escaper.message, messages))
            tools, given = self._escaper.data((tools, dict(variables)))
            tools = with_plain_parameters(tools, self._quirks[True])
        except RecursionError:
            raise InvalidInput("the tools or a call's arguments nest too deeply") from None
        if today:
            given["strftime_now"] = today.strftime
        messages = history.in_order_of_calls(messages)
        if not self._writes_calls:
            messages, tools = spelt_out(messages, tools, self.dialect.calls)
        quirks = self._quirks[bool(tools)]
        replies = Replies(self.dialect, quirks)
        messages = [
            replies.prepared(each) if len(each) > 2 else each
            for each in history.fitted(messages, quirks)
        ]
        messages[:1] = map(self._escaper.system, messages[:1])
        try:
            text = self._raw(messages, tools, given)
        except InvalidInput:
            if not tools:
                raise
            text = self._raw(messages, simplified(tools), given)
        text = replies.mended(text).replace(DISGUISE, "")
        return self._unthinking(text) if given.get("enable_thinking") is False else text

    def render_unfinished(self, messages: list[Message], *arguments: Any) -> str:
        """As `render`, but the prompt ends inside the last message, which is the assistant's."""
        *before, last = messages
        if is_mid_thought(last):
            # Few templates write a thought that no answer follows.
            thought, text = self.dialect.thought, self.render(before, *arguments)
            if thought.stage_after(text[-_END_LENGTH:]) is not Stage.THOUGHT:
                text = text.removesuffix(thought.empty) + thought.opening
            return text + self._escaper.data(str(last["reasoning_content"]))
        marked = last | {"content": last["content"] + _END_OF_PROMPT}
        text, found, _ = self.render([*before, marked], *arguments).partition(_END_OF_PROMPT)
        if not found:
            raise InvalidInput("the chat template leaves out the message that is to be continued")
        return text

    def with_thought_apart(self, unfinished: Message) -> Message:
        """A content that opens a thought and does not close it is the beginning of that thought."""
        thought, text = self.dialect.thought, unfinished["content"].lstrip()
        begun = text.removeprefix(thought.open).lstrip()
        if not text.startswith(thought.open) or thought.close in text:
            return unfinished
        return unfinished | {"content": "", "reasoning_content": begun}

    def stage_after(self, prompt: Sequence[int]) -> Stage:
        """Where the reply to a prompt begins."""
        end = [token for token in prompt[-_END_LENGTH:] if token >= 0]
        return self.marks.dialect.thought.stage_after(self.marks.decode(end))

    def _raw(
        self, messages: list[Message], tools: list[Tool], variables: Mapping[str, Any] = {}
    ) -> str:
        return self.tokenizer.render(messages, tools, variables, self.source)

    def _unthinking(self, text: str) -> str:
        """Some templates have no switch for thinking, so the prompt does the thought for them."""
        thought = self.dialect.thought
        stage = thought.stage_after(text[-_END_LENGTH:])
        if not self.reasons or stage is Stage.AFTER_THOUGHT:
            return text
        if stage is Stage.THOUGHT:
            text = text.rstrip().removesuffix(thought.open)
        return text + thought.empty


def is_mid_thought(message: Message) -> bool:
    return "reasoning_content" in message and not message["content"]
