"""A runner that begins each step before the last is collected changes no result."""

import copy

import pytest

from tenuto import Engine
from tenuto.kernels.runner import HostRunner
from tests.engine.support import PAGE, SAMPLED, assert_empty, bits


class Overlapping:
    """A decoder and its runner. As on a GPU, a sampler's latest token stays with the runner."""

    overlaps = True

    def __init__(self, decoder):
        self._decoder, self._latest, self.ran_ahead = decoder, {}, 0

    def __getattr__(self, name):
        return getattr(self._decoder, name)

    def runner(self, arenas):
        self._host = HostRunner(self._decoder, arenas)
        self.sampler = self._host.sampler
        return self

    def forward(self, segments):
        self.ran_ahead += sum(each.uncollected for each in segments)
        known = [
            each._replace(tokens=self._latest[each.sampler]) if each.uncollected else each
            for each in segments
        ]
        step = self._host.forward(known)
        sample = step.sample

        def sample_and_keep(masks):
            sample(masks)
            for each, output in zip(segments, step.collect(), strict=True):
                self._latest[each.sampler] = output and output.token_ids

        step.sample = sample_and_keep
        return step


SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": ["north", "south"]}}}
CASES = [
    SAMPLED | {"max_tokens": 70, "frequency_penalty": 1, "top_logprobs": 2},
    SAMPLED | {"max_tokens": 1},
    *(SAMPLED | {"max_tokens": 70, "seed": seed} for seed in range(3)),
    SAMPLED | {"max_tokens": 70, "stop": list("abcdefgh")},
    SAMPLED | {"max_tokens": 70, "stop_token_ids": list(range(60)), "min_tokens": 9},
    {"seed": 1, "response_format": SCHEMA},
]


@pytest.mark.parametrize("memory", [1000 * PAGE, 12 * PAGE])
def test_overlap_changes_no_reply_and_no_score(tiny_model, memory):
    def converse(model, memory):
        with Engine(model, memory=memory) as engine:
            chats = [engine.session() for _ in CASES]
            turns = [(chat, "Go on.", case) for chat, case in zip(chats, CASES, strict=True)]
            replies = engine.send_all(turns) + engine.send_all(turns)
            with chats[1].stream("More.", **SAMPLED) as stream:
                replies += [(next(stream), stream.stop())[1]]
            chats.append(engine.session(raw=True))
            chats[-1].send("Go", max_tokens=0)
            scores = chats[-1].score(["x" * 150, "y"])
            for chat in chats:
                chat.delete()
            assert_empty(engine)
            return list(map(bits, replies)), scores, engine.stats().preemptions > 0

    model = copy.copy(tiny_model)
    model.decoder, model.turn_bytes = Overlapping(model.decoder), lambda request: 0
    *results, preempted = converse(model, memory)
    assert results == list(converse(tiny_model, 1000 * PAGE)[:2])
    assert model.decoder.ran_ahead > 100 and preempted == (memory == 12 * PAGE)
