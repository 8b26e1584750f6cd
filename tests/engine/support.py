import copy

import tenuto
from tenuto.kernels.runner import HostDecoder
from tenuto.ops import Model
from tenuto.state import FixedState, LatentBuffer, State

PAGE = 8192
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "max_tokens": 12, "ignore_eos": True}


class Watched(HostDecoder):
    """A real decoder that logs its batches, and calls `before_step` so that a test can fail one."""

    def __init__(self, decoder):
        self._decoder = decoder
        self.batches = []
        self.before_step = lambda segments: None

    def __getattr__(self, name):
        return getattr(self._decoder, name)

    def step(self, arenas, segments):
        self.batches.append([len(segment.tokens) for segment in segments])
        self.before_step(segments)
        return self._decoder.step(arenas, segments)

    def fail_after(self, steps, error=RuntimeError):
        at = len(self.batches) + steps

        def fail(segments):
            if len(self.batches) > at:
                raise error("injected")

        self.before_step = fail

    def heal(self):
        self.before_step = lambda segments: None


def watched(model, step_tokens=None):
    model = copy.copy(model)
    model.decoder = Watched(model.decoder)
    model.speculates = False  # So that a step gives one token.
    model.step_tokens = step_tokens or model.step_tokens
    return model


def bits(reply):
    return reply.text, reply.token_ids, reply.logprobs


def cold(model, texts, options=GREEDY, **settings):
    """The replies of one chat, alone in a new engine with no prefix cache."""
    with tenuto.Engine(model, prefix_cache=False, memory="256MiB") as engine:
        chat = engine.session(**settings)
        return [bits(chat.send(text, **options)) for text in texts]


def assert_empty(engine):
    runtime = getattr(engine, "_engine", engine)._runtime
    with runtime._one_spiller:  # A spill in the background holds what it writes until it ends.
        pass
    stats = runtime.stats()
    assert (stats.resident_bytes, stats.running, stats.queued) == (0, 0, 0), stats
    assert runtime.pool.held_pages == 0
    runtime.pool.audit()


class Scripted(Model):
    """Each turn is the function, or the generator function, that was sent."""

    step_tokens = 100

    def new_state(self, pool):
        return State(log=LatentBuffer(), carry=FixedState())

    def prepare(self, script, priority=0, nbytes=0):
        return script, priority, nbytes

    def priority(self, request):
        return request[1]

    def turn_bytes(self, request):
        return request[2]

    def turn(self, state, request):
        return request[0](state)
