"""Rows that a session reserved and did not fill never show what the page held before."""

import numpy as np
import pytest
import torch

import tenuto
from tenuto.ops import Call, Model
from tenuto.state import CacheGroup, PagedKV, PagePool, State

SECRET = 1234.5


def fill(items):
    for kv, layers, tokens, value in items:
        for layer in layers:
            kv.update(layer, *torch.full((2, tokens, 2, 8), value))
    return [None] * len(items)


class TwoCaches(Model):
    cache_groups = (CacheGroup(2, 2, 8), CacheGroup(1, 2, 8))

    def new_state(self, pool):
        return State(thinker=PagedKV(pool), talker=PagedKV(pool))

    def turn(self, state, request):
        layers, tokens, value = request
        for kv in (state.thinker, state.talker):
            yield Call(fill, (kv, layers, tokens, value), rows=[(kv, tokens)])


def values_in(session):
    layers = [*session.view("thinker"), *session.view("talker")]
    return {number for layer in layers for part in layer for number in part.unique().tolist()}


@pytest.mark.parametrize("lengths", [[70], [1, 30, 2, 37]])
def test_a_tenant_sees_and_stores_nothing_of_a_deleted_session(lengths, tmp_path):
    with tenuto.Engine(TwoCaches(), store=tmp_path / "store") as engine:
        with engine.session(tenant="ada") as secret:
            secret.send((range(3), 96, SECRET))
        session = engine.session("a", tenant="bob")
        for tokens in lengths:
            session.send(([0], tokens, 1.0))
        assert values_in(session) == {0.0, 1.0}
        session.save(tmp_path / "saved")
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert np.float32(SECRET).tobytes() not in path.read_bytes()


def test_a_fork_sees_nothing_of_the_rows_that_its_parent_added_to_their_page():
    with tenuto.Engine(TwoCaches()) as engine:
        parent = engine.session()
        parent.send((range(3), 5, 1.0))
        fork = parent.fork()
        parent.send((range(3), 5, SECRET))
        fork.send(([], 5, 1.0))
        assert values_in(fork) == {0.0, 1.0}
        assert values_in(parent) == {1.0, SECRET}


def test_rows_reserved_by_hand_are_zero_after_a_cut():
    kv = PagedKV(PagePool(CacheGroup(1, 2, 8)))
    kv.stage(torch.full((2, 1, 10, 2, 8), SECRET))
    kv.truncate(4)
    kv.sequence.reserve(6)
    kv.sequence.advance()
    assert kv.view()[0][0][:, 0, 0].tolist() == [SECRET] * 4 + [0] * 6
