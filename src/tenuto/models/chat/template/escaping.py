"""Keeps the control tokens that a message spells from becoming real ones."""

import re

from tenuto.models.chat.dialects.description import Data, Dialect, Thought, map_texts
from tenuto.models.chat.dialects.markers import BREAK, breaker, tags_of
from tenuto.models.chat.messages import Message
from tenuto.models.chat.template.calls import with_parsed_arguments
from tenuto.models.chat.tokenizer import ChatTokenizer

_INSIDE_A_WORD = re.compile(r"/(?=(?:no_)?think[^\s.,;!)])")


class Escaper:
    def __init__(
        self, tokenizer: ChatTokenizer, source: str, dialect: Dialect, *, opens_thought: bool
    ) -> None:
        self._thought, self._opens_thought = dialect.thought, opens_thought
        self._has_switches = "/no_think" in source
        tags = {*tags_of(dialect), "<tool_response>", "</tool_response>"}
        # Tokenizers also add tokens for ordinary text, such as Gemma's for HTML and spaces.
        self.control_tokens = tokenizer.special_tokens | {
            spelling
            for spelling in tokenizer.added_tokens
            if spelling in tags
            or spelling.startswith(("<|", "<\uff5c"))
            or (spelling.startswith(("<", "[")) and spelling in source)
        }
        # Templates search messages for their tags, whether or not those are tokens.
        self._break = breaker([*self.control_tokens, *filter(source.__contains__, tags)])

    def data(self, data: Data) -> Data:
        return map_texts(self._break_in_brackets, data)

    def message(self, message: Message) -> Message:
        content = message["content"]
        if message["role"] == "assistant" and self._begins_with_thought(message):
            return self.message(message | {"content": ""}) | {"content": self._reply(content)}
        if len(message) == 2 and isinstance(content, str):
            text = self._break(content)
            return message if text is content else message | {"content": text}
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": list(map(with_parsed_arguments, calls))}
        return self.data(message)

    def system(self, message: Message) -> Message:
        """SmolLM3's template takes out its switches, which joins the text on either side."""
        if not self._has_switches or message["role"] != "system":
            return message
        return message | {"content": _INSIDE_A_WORD.sub(f"/{BREAK}", message["content"])}

    def _break_in_brackets(self, text: str) -> str:
        """Some templates make tags of keys, and their own brackets could complete a token."""
        return self._break(text) if text.isidentifier() else self._break(f"<{text}>")[1:-1]

    def _begins_with_thought(self, message: Message) -> bool:
        """Some clients send a thought inside the content, and 0.1.0 stored it there."""
        thought, content = self._thought, message["content"]
        if thought.close not in content or thought.framing or "reasoning_content" in message:
            return False
        return content.lstrip().startswith(thought.open) or (
            self._opens_thought and not _is_spoken_of(thought, content)
        )

    def _reply(self, content: str) -> str:
        """The markers round its thought stay whole, for the template to find."""
        before, close, answer = content.partition(self._thought.close)
        opened = before.split(self._thought.open, 1)
        return self._thought.open.join(map(self._break, opened)) + close + self._break(answer)


def _is_spoken_of(thought: Thought, content: str) -> bool:
    before = content.partition(thought.close)[0]
    is_quoted = before.endswith((" ", "`", "'", '"')) or before.count("```") % 2 == 1
    return is_quoted or thought.open in before
