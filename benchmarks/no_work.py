"""A chat model with a real tokenizer and real pages, whose runner does no arithmetic."""

import time

from tenuto.kernels.runner import Output
from tenuto.memory.layout import CacheGroup
from tenuto.models.adapters import Adapters
from tenuto.models.chat import ChatModel
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.text.cache.paged import PagedCache


class NoWork:
    """A decoder, its runner and its step. It always samples one word."""

    cache_groups = (CacheGroup(layers=1, heads=1, head_dim=16),)
    max_context, device, arithmetic, overlaps = 262_144, "cpu", "none", False

    def __init__(self, vocab_size, token):
        self.vocab_size, self._output = vocab_size, Output((token,), (-1.0,))
        self.watch(1)

    def watch(self, sequences):
        """Record steps from the first that decodes this many. Until then, give latecomers time."""
        self._sequences, self.steps = sequences, []

    def runner(self, arenas):
        return self

    def sampler(self, params, prompt):
        return params

    def forward(self, segments):
        self._count = len(segments)
        if self.steps or [len(each.tokens) for each in segments] == [1] * self._sequences:
            self.steps.append((time.perf_counter(), self._count))
        else:
            time.sleep(0.005)
        return self

    def sample(self, masks):
        pass

    def collect(self):
        return [self._output] * self._count


def no_work_model(folder):
    tokenizer = ChatTokenizer(folder)
    (word,) = tokenizer.encode(" word")
    decoder = NoWork(2**18, word)
    return ChatModel(decoder, PagedCache, tokenizer, {"weights": "none"}, Adapters(None, None))
