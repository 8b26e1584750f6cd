"""A stateful model of your own: a recurrent network that follows a stream of readings.

It has no code for batching, rollback, fork or rewind. Run: python examples/own_model.py
"""

import torch

import tenuto
from tenuto.ops import Call, Model
from tenuto.state import FixedState, LatentBuffer, State


class Tracker(Model):
    def __init__(self):
        torch.manual_seed(0)
        self.cell = torch.nn.GRUCell(1, 8).requires_grad_(False)

    def new_state(self, pool):
        return State(hidden=FixedState(torch.zeros(8)), recent=LatentBuffer(maxlen=4))

    def turn(self, state, readings):
        for reading in readings:
            hidden = yield Call(self.step, (torch.tensor([float(reading)]), state.hidden.view()))
            state.hidden.commit(hidden)
            state.recent.append(reading)
        return state.hidden.view().sum().item()

    def step(self, items):  # One item from each session that is ready.
        readings, hidden = map(torch.stack, zip(*items, strict=True))
        return self.cell(readings, hidden).unbind()


if __name__ == "__main__":
    with tenuto.Engine(Tracker()) as engine:
        sensor = engine.session("sensor")
        sensor.send([1, 2, 3])
        try:
            sensor.send([4, "five"])
        except ValueError:
            print("after a failed turn:", sensor.view("recent"))
        twin = sensor.fork()
        print("two futures:", engine.send_all([(sensor, [4, 5]), (twin, [-4, -5])]))
        sensor.rewind(1)
        print("after a rewind:", sensor.view("recent"), "and the fork:", twin.view("recent"))
