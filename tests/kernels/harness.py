"""Runs token sequences through a decoder, in pages full of NaN."""

import json
import random

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tenuto.kernels.batch import Carry, Segment
from tenuto.kernels.reference import ReferenceDecoder
from tenuto.kernels.roles import LINEARS
from tenuto.memory.layout import PAGE_TOKENS, Arena
from tenuto.models.fused import Weights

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
    """One table serves every cache group."""

    def __init__(self, decoder, capacity=64):
        self.decoder = decoder
        self.arenas = [Arena(group, capacity) for group in decoder.cache_groups]
        self.arena = self.arenas[0]
        for arena in self.arenas:
            arena.flat.fill_(torch.nan)
        self._free = random.Random(0).sample(range(capacity), capacity)

    def table(self, tokens):
        return [self._free.pop() for _ in range(-(-tokens // PAGE_TOKENS))]

    def release(self, page):
        self._free.append(page)

    def tables(self, tokens):
        return [self.table(tokens)] * len(self.arenas)

    def step(self, *segments):
        """Each segment's logits, or None."""
        rows = iter(self.decoder.step(self.arenas, segments))
        return [next(rows) if segment.wanted else None for segment in segments]

    def last(self, tokens, **options):
        """The logits after a whole prompt, read alone."""
        tables = self.tables(len(tokens))
        return self.step(Segment(tokens, 0, tables, True, carry=self.carry(None), **options))[0]

    def carry(self, before):
        net = self.decoder._shape.delta_net
        return net and Carry(before, torch.full(net.slot_shape, torch.nan))

    def every(self, tokens, **options):
        """The logits after each token, from one batch of a segment a token."""
        tables = self.tables(len(tokens))
        return self.step(*(Segment([t], i, tables, True, **options) for i, t in enumerate(tokens)))


def reference(folder, kv_dtype=torch.float32):
    checkpoint = Weights(folder)
    return ReferenceDecoder(checkpoint.architecture, checkpoint.read, kv_dtype)


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def prompt(length, seed=0):
    return random.Random(seed).choices(range(259), k=length)


def bits(logits):
    assert np.isfinite(logits.values).all()
    return logits.values.tobytes(), logits.best, logits.log_total


def error(logits, expected):
    return np.abs(logits.values - expected.values).max()


def random_lora(folder, rank=3, roles=LINEARS, seed=0):
    shape, generator = Weights(folder).architecture, torch.Generator().manual_seed(seed)

    def pair(*sizes):
        *experts, outputs, inputs = sizes
        a = torch.randn(*experts, rank, inputs, generator=generator) / inputs**0.5
        return a, torch.randn(*experts, outputs, rank, generator=generator) / rank**0.5 / 2

    return {place: pair(*shape.shape(*place)) for place in shape.linears if place[0] in roles}


class Stream:
    """One sequence, which poisons and reuses each page as soon as it can no longer see it."""

    def __init__(self, pages, tokens, start=0, **options):
        self.pages, self.tokens, self.options = pages, tokens, options
        self.start = self.seen = start
        self.held = [{} for _ in pages.arenas]
        self.slot = None

    @property
    def left(self):
        return self.start + len(self.tokens) - self.seen

    def next(self, count, wanted=1):
        tokens = self.tokens[self.seen - self.start :][:count]
        carry = self.pages.carry(self.slot)
        self.slot = carry and carry.after
        segment = Segment(tokens, self.seen, [], wanted, carry=carry, **self.options)
        for arena, held in zip(self.pages.arenas, self.held, strict=True):
            first, low = segment.attention_span(arena.group, self.seen)
            for index in [i for i in held if first <= i * PAGE_TOKENS <= low - PAGE_TOKENS]:
                arena.keys[held[index]] = arena.values[held[index]] = torch.nan
                self.pages.release(held.pop(index))
            if arena.group.window and (page := held.get(low // PAGE_TOKENS)) is not None:
                arena.keys[page, ..., : low % PAGE_TOKENS] = torch.nan
                arena.values[page, :, :, : low % PAGE_TOKENS] = torch.nan
            for index in range(self.seen // PAGE_TOKENS, -(-segment.end // PAGE_TOKENS)):
                if index not in held:
                    (held[index],) = self.pages.table(1)
            segment.tables.append(list(held.values()))
        self.seen = segment.end
        return segment

    def finish(self, count):
        """The logits after each slice of `count` tokens."""
        return [self.pages.step(self.next(count))[0] for _ in range(-(-self.left // count))]
