"""A robot stores its inputs, and replays them when it wakes."""

import numpy as np
import pytest

import tenuto
from tenuto.models import dreamzero
from tenuto.store import Store
from tests.dreamzero.checkpoints import observe


def play(session, indices):
    return [session.send(observe(index)).actions.tolist() for index in indices]


def attention_chunks(folder):
    savepoints = Store(folder).read("", "arm").manifest.savepoints
    return sum(len(each.chunks_of(name)) for each in savepoints for name in ("kv", "negative_kv"))


def test_after_a_restart_and_a_rewind_it_gives_the_same_actions(quick_model, tmp_path):
    with tenuto.Engine(quick_model, store=tmp_path / "whole", store_cache=True) as engine:
        unbroken = play(engine.session("arm"), range(6))
    with tenuto.Engine(quick_model, store=tmp_path / "inputs") as engine:
        play(engine.session("arm"), range(3))
    with tenuto.Engine(quick_model, store=tmp_path / "inputs") as engine:
        robot = engine.session("arm")
        assert play(robot, range(3, 6)) == unbroken[3:]
        robot.rewind(to=2)
        assert play(robot, [2]) == unbroken[2:3]
    assert attention_chunks(tmp_path / "whole") > attention_chunks(tmp_path / "inputs") == 0


def test_it_moves_to_another_dtype_and_to_no_other_networks(checkpoint, quick_model, tmp_path):
    with tenuto.Engine(quick_model, store=tmp_path) as engine:
        play(robot := engine.session("arm"), range(2))
        expected = play(robot.fork(), [2])
    other = dreamzero.load(checkpoint, schedule="mask5", streaming_vae=True)
    with (
        tenuto.Engine(other, store=tmp_path, migrate=True) as engine,
        pytest.raises(tenuto.CorruptSnapshot, match="only a dtype"),
    ):
        play(engine.session("arm"), [2])
    narrow = dreamzero.load(checkpoint, schedule="mask5", dtype="bfloat16")
    with tenuto.Engine(narrow, store=tmp_path, migrate=True) as engine:
        prediction = engine.session("arm").send(observe(2))
        afresh = play(engine.session(), [2])
    assert prediction.reset is None
    errors = [np.abs(np.subtract(each, expected)).max() for each in (prediction.actions, afresh)]
    assert errors[0] < errors[1] / 2
