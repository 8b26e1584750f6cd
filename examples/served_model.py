"""A moving average of frames: `tenuto serve examples/served_model.py:Smoother`."""

import torch

from tenuto import InvalidInput
from tenuto.ops import Call, Commit, Model, Receive, verb
from tenuto.state import FixedState, State


class Smoother(Model):
    def new_state(self, pool):
        return State(mean=FixedState(torch.zeros(4, 4)), rate=FixedState())

    def start(self, state, rate=0.5):  # The session's settings.
        state.rate.commit(float(rate))

    def prepare(self, frame, gain=1.0):  # The arguments of `send` and `stream`.
        return frame, gain

    def turn(self, state, request):
        frame, gain = request
        if frame is not None:
            return gain * (yield from self.add(state, frame))
        while (frame := (yield Receive())) is not None:
            yield Commit(gain * (yield from self.add(state, frame)))

    def add(self, state, frame):
        frame = torch.as_tensor(frame, dtype=torch.float32)
        if frame.shape != (4, 4):
            raise InvalidInput(f"a frame is 4 x 4, not {list(frame.shape)}")
        mean = yield Call(self.blend, (state.mean.view(), frame, state.rate.view()))
        state.mean.commit(mean)
        return mean

    def blend(self, items):
        return [mean.lerp(frame, rate) for mean, frame, rate in items]

    @verb
    def brightness(self, state):
        return state.mean.view().mean().item()
