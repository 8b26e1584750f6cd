"""After a batch fails, its healthy items run again as their turns gave them."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tenuto import Engine
from tenuto.ops import Call
from tests.engine.support import Scripted


@dataclass
class Cache:
    layers: list


# How to make an item, and how a batch function changes it in place and reads it.
KINDS = {
    "list": (lambda: [0], lambda item: item.append(0) or len(item)),
    "dict": (lambda: {"n": 1}, lambda item: item.update(n=item["n"] + 1) or item["n"]),
    "tensor": (lambda: torch.ones(1), lambda item: item.add_(1).item()),
    "array": (lambda: np.ones(1), lambda item: np.add(item, 1, out=item).item()),
    "object": (lambda: Cache([[0]]), lambda item: item.layers[0].append(0) or len(item.layers[0])),
    "generator": (
        lambda: torch.Generator().manual_seed(0),
        lambda item: torch.rand(1, generator=item).item(),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_failed_batch_changed_in_place_is_put_back(kind):
    make, change = KINDS[kind]
    sizes = []

    def step(items):
        sizes.append(len(items))
        return [change(item) / divisor for item, divisor in items]

    def script(divisor):
        def turn(state):
            item = make()
            state.log.append((yield Call(step, (item, divisor))))
            state.log.append((yield Call(step, (item, divisor))))

        return turn

    with Engine(Scripted()) as engine:
        healthy, faulty, alone = (engine.session() for _ in range(3))
        with pytest.raises(ZeroDivisionError):
            engine.send_all([(healthy, script(1)), (faulty, script(0))])
        alone.send(script(1))
        assert sizes[:3] == [2, 1, 1]
        assert (healthy.view("log"), faulty.turns) == (alone.view("log"), 0)


def test_a_function_that_gives_too_few_results_commits_nothing_wrong():
    def script(number):
        return lambda state: (yield Call(only_first, number))

    def only_first(items):
        return items[:1]

    with Engine(Scripted()) as engine:
        assert engine.send_all([(engine.session(), script(n)) for n in range(3)]) == [0, 1, 2]


def test_an_error_that_is_kept_holds_no_memory():
    def script(divisor):
        def turn(state):
            state.log.append(bytes(1000))
            yield Call(invert, (divisor, state.log.handles()))

        return turn

    def invert(items):
        return [1 / divisor for divisor, _ in items]

    with Engine(Scripted()) as engine:
        with engine.session() as healthy, engine.session() as faulty:
            turns = [(healthy, script(1)), (faulty, script(0))]
            _, error = engine.send_all(turns, return_exceptions=True)
        assert isinstance(error, ZeroDivisionError) and engine.stats().resident_bytes == 0
