"""Runs token sequences through a decoder, in pages full of NaN."""

import random

import numpy as np
import torch

from tenuto.kernels.batch import Segment
from tenuto.kernels.reference import ReferenceDecoder
from tenuto.memory.layout import PAGE_TOKENS, Arena
from tenuto.models.fused import Checkpoint

# Nothing here is a multiple of a vector, a tile or a page.
ODD = {
    "hidden_size": 75,
    "intermediate_size": 101,
    "num_attention_heads": 15,
    "num_key_value_heads": 3,
    "head_dim": 38,
    "vocab_size": 301,
}


class Pages:
    def __init__(self, decoder, capacity=64):
        self.decoder = decoder
        self.arena = Arena(decoder.cache_groups[0], capacity)
        self.arena.flat.fill_(torch.nan)
        self._free = random.Random(0).sample(range(capacity), capacity)

    def table(self, tokens):
        return [self._free.pop() for _ in range(-(-tokens // PAGE_TOKENS))]

    def step(self, *segments):
        return self.decoder.step([self.arena], segments)

    def last(self, tokens):
        """The logits after a whole prompt, read alone."""
        return self.step(Segment(tokens, 0, [self.table(len(tokens))], True))[0]

    def every(self, tokens):
        """The logits after each token, from one batch of a segment a token."""
        tables = [self.table(len(tokens))]
        return self.step(*(Segment([token], i, tables, True) for i, token in enumerate(tokens)))


def reference(folder, kv_dtype=torch.float32):
    checkpoint = Checkpoint(folder)
    return ReferenceDecoder(checkpoint.architecture, checkpoint.read, kv_dtype)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(259), k=length)


def bits(logits):
    assert np.isfinite(logits.values).all()
    return logits.values.tobytes(), logits.best, logits.log_total


def error(logits, expected):
    return np.abs(logits.values - expected.values).max()
