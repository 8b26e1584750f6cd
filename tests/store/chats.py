"""Chats for the tests of stored sessions, and a model with every kind of state."""

import torch

from tenuto.ops import Model
from tenuto.state import CacheGroup, FixedState, LatentBuffer, PagedKV, State

OPTIONS = {"temperature": 0.9, "seed": 7, "max_tokens": 8, "ignore_eos": True}
TEXTS = [f"Question {number}, which is longer than a page." for number in range(4)]


def say(chat, text):
    reply = chat.send(text, **OPTIONS)
    return reply.text, reply.token_ids, reply.logprobs


def store_of(engine):
    return engine._runtime.storage.open()


class Hybrid(Model):
    """Full attention, a sliding window, a ring and a recurrent state, all shown in its reply."""

    cache_groups = (CacheGroup(1, 2, 8), CacheGroup(2, 1, 4, torch.bfloat16, window=40))

    def new_state(self, pool):
        return State(kv=PagedKV(pool), frames=LatentBuffer(2), carry=FixedState(torch.zeros(8)))

    def turn(self, state, seed):
        yield None
        generator = torch.Generator().manual_seed(seed)
        shapes = [(25, 2, 8), (25, 1, 4), (25, 1, 4)]
        keys = [torch.randn(shape, generator=generator) for shape in shapes]
        state.kv.commit((keys, [each + state.carry.view()[0] for each in keys]))
        state.frames.append(torch.randn(1024, generator=generator))
        seen = [tensor.float().flatten() for layer in state.kv.view() for tensor in layer]
        seen = torch.cat([*seen, *state.frames.view()])
        state.carry.commit(torch.tanh(state.carry.view() + seen.view(-1, 4).mean()))
        return [*seen.tolist(), *state.carry.view().tolist()]
