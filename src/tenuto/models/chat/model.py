"""A conversation whose logits come from a `Decoder`, over pages of keys and values."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.kernels.runner import Decoder
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import common_prefix
from tenuto.memory.sequence import pages_for
from tenuto.memory.window import Window
from tenuto.models.adapters import Adapters
from tenuto.models.chat.context import Context, Prompt
from tenuto.models.chat.conversation import Conversation
from tenuto.models.chat.messages import Message
from tenuto.models.chat.options import Options
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.transcript import Transcript, joined, opening
from tenuto.ops.forward import WINDOW_MARGIN, Embed, Forward
from tenuto.ops.model import Turn
from tenuto.state import PagedKV, PagePool
from tenuto.state.base import StateObject

MIN_WINDOW = 2 * PAGE_TOKENS


class ChatModel(Conversation):
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: ChatTokenizer,
        identity: Mapping[str, str],
        adapters: Adapters | None = None,
    ) -> None:
        sizes = {"max_context": decoder.max_context, "vocab_size": decoder.vocab_size}
        super().__init__(tokenizer, identity, adapters, **sizes)
        self.decoder = decoder
        self.cache_groups = decoder.cache_groups
        self.cache_device = decoder.device
        if self.cache_device != "cpu":
            self.step_tokens = 2048
        self.arithmetic = decoder.arithmetic

    def cache_objects(self, pool: PagePool) -> dict[str, StateObject]:
        return {"kv": PagedKV(pool, self.max_context)}

    def check_cache(self, state: Any) -> None:
        sequence, skipped = state.kv.sequence, Context.read(state.context).skipped
        if sequence.start or (skipped and sequence.seen != skipped + len(state.tokens.view())):
            raise ValueError("its tokens do not describe its attention state")
        if sequence.window and sequence.window.total > self.max_context:
            raise ValueError("its window is longer than this model's context")

    def cache_bytes(self, tokens: int) -> int:
        return sum(
            (pages_for(min(tokens, (group.window or tokens) + WINDOW_MARGIN)) + 1)
            * group.page_bytes
            for group in self.cache_groups
        )

    def score(self, state: Any, prompt: Prompt) -> Forward:
        return Forward(
            self.decoder,
            state.kv,
            prompt.tokens,
            prompt.reusable,
            prompt.salt,
            adapter=prompt.adapter,
            embed=self.embedder(state),
            skipped=prompt.context.skipped,
        )

    def embedder(self, state: Any) -> Embed | None:
        return None

    def open_window(self, state: Any, size: object) -> None:
        """The first tokens are the pages of the system messages and tools."""
        if type(size) is not int or not MIN_WINDOW <= size <= self.max_context:
            raise InvalidInput(
                f"window must be a number of tokens from {MIN_WINDOW} to the model's context of "
                f"{self.max_context}, not {size!r:.40}"
            )
        total = size - size % PAGE_TOKENS
        state.kv.sequence.window, state.kv.sequence.max_context = Window(0, total), None
        system = opening(state.messages.view())
        asked = ([*system, {"role": "user", "content": text}] for text in "A?")
        tokens = common_prefix(*(self.render(state, Options(), each) for each in asked))
        first = max(pages_for(tokens), 1) * PAGE_TOKENS
        if first >= total:
            raise InvalidInput(
                f"the system messages and tools take {tokens} tokens, which a window keeps for "
                f"good; make window well over {first}, not {size}"
            )
        state.kv.sequence.window = Window(first, total)

    def window(self, state: Any) -> Window | None:
        window: Window | None = state.kv.sequence.window
        return window

    def remember(
        self, state: Any, options: Options, transcript: Transcript, prompt: Prompt, scoring: Any
    ) -> Turn[int]:
        """The next prompt differs from these tokens somewhere, if only in how a reply is spelt.

        By then a window may have freed what a cut at that place needs, so the cut is made now.
        """
        length = prompt.context.skipped + len(prompt.tokens)
        reaches = map(state.kv.sequence.reach, range(len(self.cache_groups)))
        if not prompt.context.skipped and all(length <= (reach or length) for reach in reaches):
            return (yield from super().remember(state, options, transcript, prompt, scoring))

        render = partial(self.continued, state, options)
        coming, context = render(transcript.messages), prompt.context
        agreed = common_prefix(prompt.tokens, coming)
        if context.skipped and agreed < prompt.reusable:
            scoring.keep(-context.skipped)
            agreed, context = 0, context._replace(skipped=0)
        else:
            scoring.keep(agreed)
        prompt = prompt._replace(tokens=coming[:agreed], reusable=agreed, context=context)
        if not (window := self.window(state)):
            return (yield from super().remember(state, options, transcript, prompt, scoring))

        # Messages go only once there are rows for all that comes after them.
        if state.kv.sequence.seen < context.skipped + agreed:
            yield (scoring := self.score(state, prompt))
            scoring.keep(agreed)
        visible = window.start(context.skipped + agreed)
        if visible > window.first:
            kept = transcript.shorten(render, coming, context.skipped + len(coming) - visible)
            gone = len(coming) - len(kept)
            context = Context(context.adapter, context.skipped + gone, context.forgotten + gone)
            prompt = prompt._replace(tokens=kept[: agreed - gone], context=context)
        yield from super().remember(state, options, transcript, prompt, scoring)
        return context.forgotten - context.skipped + visible - window.first

    def continued(self, state: Any, options: Options, messages: list[Message]) -> list[int]:
        """The tokens of some next prompt."""
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "?"}
            for call in messages[-1].get("tool_calls", ())
        ]
        following = results or [{"role": "user", "content": "?"}]
        return self.render(state, options, joined(messages, following))
