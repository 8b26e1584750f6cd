"""A conversation whose logits come from a `Decoder`, over pages of keys and values."""

from collections.abc import Mapping
from typing import Any

from tenuto.kernels.batch import Decoder
from tenuto.memory.sequence import pages_for
from tenuto.models.chat.conversation import Conversation, Prompt
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.ops.forward import Forward
from tenuto.state import PagedKV, PagePool
from tenuto.state.base import StateObject


class ChatModel(Conversation):
    def __init__(
        self, decoder: Decoder, tokenizer: ChatTokenizer, identity: Mapping[str, str]
    ) -> None:
        super().__init__(
            tokenizer, identity, max_context=decoder.max_context, vocab_size=decoder.vocab_size
        )
        self.decoder = decoder
        self.cache_groups = decoder.cache_groups
        self.arithmetic = decoder.arithmetic

    def cache_objects(self, pool: PagePool) -> dict[str, StateObject]:
        return {"kv": PagedKV(pool, self.max_context)}

    def check_cache(self, state: Any) -> None:
        if state.kv.sequence.start:
            raise ValueError("its tokens do not describe its attention state")

    def cache_bytes(self, tokens: int) -> int:
        return (pages_for(tokens) + 1) * sum(group.page_bytes for group in self.cache_groups)

    def score(self, state: Any, prompt: Prompt) -> Forward:
        return Forward(self.decoder, state.kv, prompt.tokens, prompt.reusable, prompt.salt)
