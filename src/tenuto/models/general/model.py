"""Conversations whose logits come from a transformers model's own forward pass."""

from collections.abc import Mapping
from typing import Any

from tenuto.memory.sequence import pages_for
from tenuto.models.adapters import Adapters
from tenuto.models.chat.context import Prompt, Scoring
from tenuto.models.chat.conversation import Conversation
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.options import Options
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.transcript import Transcript
from tenuto.models.general.checkpoints import checkpoint_objects, stored_positions
from tenuto.models.general.decoder import GeneralDecoder
from tenuto.models.general.work import Recomputation, Recurrence
from tenuto.ops.model import Turn
from tenuto.state import PagedKV, PagePool
from tenuto.state.base import StateObject

# With no cache at all, a turn still adds its messages and writes the chat's tokens anew.
LEAST_TURN_BYTES = 16 * 1024


class AttentionModel(ChatModel):
    """All of its cache is pages, so it is a chat like the fused ones, but for `window=`."""

    decoder: GeneralDecoder

    def open_window(self, state: Any, size: object) -> None:
        Conversation.open_window(self, state, size)


class RecurrentModel(Conversation):
    """Some of its cache, or all, cannot be cut to a token. It may also have none."""

    def __init__(
        self,
        decoder: GeneralDecoder,
        tokenizer: ChatTokenizer,
        identity: Mapping[str, str],
        adapters: Adapters,
    ) -> None:
        sizes = {"max_context": decoder.max_context, "vocab_size": decoder.vocab_size}
        super().__init__(tokenizer, identity, adapters, **sizes)
        self.decoder = decoder
        self.cache_groups = decoder.cache_groups
        self.cache_device = decoder.device
        self.arithmetic = decoder.arithmetic

    def cache_objects(self, pool: PagePool) -> dict[str, StateObject]:
        objects = checkpoint_objects()
        return objects | ({"kv": PagedKV(pool, self.max_context)} if self.cache_groups else {})

    def check_cache(self, state: Any) -> None:
        position = max(stored_positions(state), default=0)
        sequence = state.kv.sequence if self.cache_groups else None
        if sequence and (sequence.start or sequence.window or sequence.seen < position):
            raise ValueError("its tokens do not describe its attention state")

    def cache_bytes(self, tokens: int) -> int:
        rows = (pages_for(tokens) + 1) * sum(group.page_bytes for group in self.cache_groups)
        # The anchor, a recent checkpoint, and the state before and after a step.
        carried = 4 * self.decoder.carrying.nbytes if self.decoder.carrying else 0
        return max(rows + carried, LEAST_TURN_BYTES)

    def score(self, state: Any, prompt: Prompt) -> Scoring:
        if self.decoder.carrying:
            return Recurrence(self.decoder, state, prompt)
        return Recomputation(self.decoder, prompt)

    def remember(
        self, state: Any, options: Options, transcript: Transcript, prompt: Prompt, scoring: Any
    ) -> Turn[int]:
        if isinstance(scoring, Recurrence):
            scoring.share()
        return super().remember(state, options, transcript, prompt, scoring)
