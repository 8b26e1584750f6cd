"""A robot's session is a value: whatever happens to it, it goes on with the same bits."""

import asyncio
import itertools
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

import tenuto
from tenuto.ops import verb
from tests.dreamzero.checkpoints import LEFT, observe


@pytest.fixture
def engine(quick_model):
    with tenuto.Engine(quick_model, memory="64MiB") as engine:
        yield engine
        engine._runtime.pool.audit()


@pytest.fixture(scope="module")
def unbroken(quick_model):
    return play(tenuto.Engine(quick_model).session(), range(8))


def play(session, indices):
    return [session.send(observe(index)).actions.tolist() for index in indices]


@contextmanager
def at_dit_pass(model, number, act):
    """Call `act` in the middle of the DiT's pass `number`, when some layers have written rows."""
    passes = itertools.count()
    hook = model._networks.dit.blocks[1].register_forward_hook(
        lambda *_: act() if next(passes) == number else None
    )
    try:
        yield
    finally:
        hook.remove()


def count_copies(engine):
    """Every copy into a state object is charged, so the list gets the size of each."""
    budget, sizes = engine._runtime.pool.budget, []
    charge = budget.charge
    budget.charge = lambda nbytes: (sizes.append(nbytes), charge(nbytes))
    return sizes


def fail():
    raise RuntimeError("out of memory")


@pytest.mark.parametrize("index", [3, 4, 6], ids=["in a window", "new window", "new instruction"])
def test_a_call_that_fails_at_any_step_changes_nothing(engine, unbroken, index):
    robot = engine.session()
    play(robot, range(index))
    before = engine.stats().resident_bytes
    with pytest.raises(tenuto.InvalidInput, match=LEFT):
        robot.send(observe(12) | {LEFT: np.zeros((90, 160, 3), np.uint8)})
    for number in range(6):  # The prefill and five denoising steps.
        with at_dit_pass(engine.model, number, fail), pytest.raises(RuntimeError):
            robot.send(observe(12, prompt=observe(index)["prompt"]))
        assert (robot.turns, engine.stats().resident_bytes) == (index, before)
    assert play(robot, [index, index + 1]) == unbroken[index : index + 2]


def test_a_call_cancelled_at_any_step_changes_nothing(quick_model, unbroken):
    async def main():
        loop = asyncio.get_running_loop()
        async with tenuto.AsyncEngine(quick_model) as engine:
            robot = await engine.session()
            await robot.send(observe(0))
            before = (await engine.stats()).resident_bytes
            for number in range(6):
                call = asyncio.ensure_future(robot.send(observe(3)))
                with at_dit_pass(
                    quick_model, number, lambda c=call: loop.call_soon_threadsafe(c.cancel)
                ):
                    await asyncio.wait([call])
                assert call.cancelled()
                assert (robot.turns, (await engine.stats()).resident_bytes) == (1, before)
            return (await robot.send(observe(1))).actions.tolist()

    assert asyncio.run(main()) == unbroken[1]


def test_actions_that_are_not_finite_never_reach_the_robot(engine):
    decoder = engine.model._networks.dit.action_decoder
    robot = engine.session()
    with (
        decoder.register_forward_hook(lambda _, __, flow: flow * np.nan),
        pytest.raises(tenuto.TenutoError, match="not finite"),
    ):
        robot.send(observe(0))
    assert robot.turns == 0


def test_fork_and_rewind_replay_the_same_actions(engine, unbroken):
    robot = engine.session()
    play(robot, range(2))
    before = engine.stats().resident_bytes
    twin, other = robot.fork(), robot.fork()
    assert engine.stats().resident_bytes == before
    for index in range(2, 7):
        other.send(observe(12, prompt=observe(0)["prompt"]))
        assert play(robot, [index]) == play(twin, [index]) == [unbroken[index]]
    robot.rewind(to=3)  # Back over a new instruction and a new window.
    assert play(robot, range(3, 8)) == unbroken[3:]


@pytest.mark.parametrize("calls", [1, 3, 4])
def test_a_robot_whose_attention_cache_is_dropped_replays_it(engine, unbroken, calls):
    @verb
    def drop(model, state):
        assert set(model.derived(state)) == {"kv", "negative_kv"}
        state.kv.allocate()
        state.negative_kv.allocate()

    robot = engine.session()
    play(robot, range(calls))
    with patch.object(type(engine.model), "drop", drop, create=True):
        robot.drop()
    assert play(robot, [calls, calls + 1]) == unbroken[calls : calls + 2]


def test_a_session_without_its_observed_latents_keeps_its_cache_until_a_new_window(
    engine, unbroken
):
    verbs = {
        "age": verb(lambda _, state: state.observed.allocate()),
        "droppable": verb(lambda model, state: bool(model.derived(state))),
    }
    robot, droppable = engine.session(), []
    play(robot, [0])
    with patch.multiple(type(engine.model), create=True, **verbs):
        robot.age()
        for call in range(1, 5):
            droppable.append(robot.droppable())
            robot.suspend()
            assert play(robot, [call]) == [unbroken[call]]
        assert [*droppable, robot.droppable()] == [False] * 4 + [True]


def test_robots_in_one_batch_get_the_bits_that_they_get_alone(engine, unbroken):
    robots = [engine.session() for _ in range(3)]
    for now in range(5):  # Each begins one call after the one before.
        due = [(robot, now - i) for i, robot in enumerate(robots) if 0 <= now - i < 3]
        replies = engine.send_all([(robot, observe(call)) for robot, call in due])
        assert [reply.actions.tolist() for reply in replies] == [unbroken[call] for _, call in due]


def test_changing_an_input_or_a_reply_leaves_the_session_alone(engine, unbroken):
    robot, sent = engine.session(), observe(0)
    reply = robot.send(sent)
    video = robot.video()
    sent[LEFT][:] = 0
    reply.latents.zero_()
    assert np.array_equal(robot.video(), video)
    assert play(robot, [1]) == unbroken[1:2]


def test_an_instruction_is_encoded_once_whatever_the_seed(engine):
    encoded = []
    encoder = engine.model._networks.text_encoder.model
    with encoder.register_forward_hook(lambda *_: encoded.append(1)):
        robots = [engine.session() for _ in range(4)]
        engine.send_all([(robot, observe(i), {"seed": i}) for i, robot in enumerate(robots[:3])])
        robots[3].send(observe(0, prompt="PUT the  brush into the pan"))
        assert len(encoded) == 2  # It and the negative prompt.
        text_bytes = robots[0].view("text").nbytes
        apart = sum(robot.nbytes for robot in robots)
        assert apart - engine.stats().resident_bytes >= 3 * 2 * text_bytes
        engine.session(tenant="other").send(observe(0))
        assert len(encoded) == 4


@pytest.mark.parametrize("streaming_vae", [False, True])
def test_a_sessions_bytes_level_off_and_stay_under_the_estimate(checkpoint, streaming_vae):
    options = {"keep_video": 4, "schedule": "mask5", "streaming_vae": streaming_vae}
    with tenuto.Engine(checkpoint, keep_turns=2, **options) as engine:
        robot, sizes = engine.session(), [0]
        estimate = engine.model.turn_bytes(engine.model.prepare(observe(1)))
        copies, copied = count_copies(engine), []
        for call in range(24):
            copies.clear()
            robot.send(observe(call % 5))
            sizes.append(engine.stats().resident_bytes)
            copied.append(sum(copies))
        assert 0 < max(copied[-8:]) <= max(copied[1:-8])
        assert max(sizes[-8:]) <= max(sizes[:-8])
        assert max(np.diff(sizes)) <= estimate
        robot.reset()
        assert engine.stats().resident_bytes == 0


def test_2000_steps_copy_only_what_they_add_and_their_history_spills(quick_model):
    frame, latents = torch.zeros(16, 16, 3, dtype=torch.uint8), torch.zeros(16, 2, 2, 2)

    @verb
    def step(_, state, number):  # What a call appends, without the networks.
        state.frames.append(frame)
        state.predicted.append(latents + number)

    with (
        patch.object(type(quick_model), "step", step, create=True),
        tenuto.Engine(quick_model, memory="64KiB", keep_turns=2) as engine,
    ):
        robot, copies, sizes = engine.session(), count_copies(engine), []
        for number in range(2000):
            robot.step(number)
            sizes.append(engine.stats().resident_bytes)
        assert copies == [frame.nbytes, latents.nbytes] * 2000
        assert set(sizes[50:]) == {robot.nbytes}
        robot.suspend()
        assert engine.stats().resident_bytes == 0
        assert [int(each.max()) for each in robot.view("predicted")] == [1996, 1997, 1998, 1999]


def test_rewind_history_that_outgrows_the_budget_loses_only_its_caches(quick_model, unbroken):
    with tenuto.Engine(quick_model, memory="220KiB") as engine:
        robot = engine.session()
        assert play(robot, range(8)) == unbroken
        robot.rewind(to=3)
        assert not len(robot.view("kv")[0][0])
        assert play(robot, [3]) == unbroken[3:4]
        assert engine.stats().spills == engine.stats().wakes == 0


def test_robots_that_share_stored_pages_fit_a_budget_that_holds_one(quick_model, unbroken):
    with tenuto.Engine(quick_model, memory="200KiB") as engine:
        robots = [engine.session(str(number)) for number in range(4)]
        for index in range(2):
            replies = engine.send_all([(robot, observe(index)) for robot in robots])
            for reply in replies:
                assert reply.actions.tolist() == unbroken[index]


def test_a_snapshot_made_with_other_prompts_is_refused(engine, checkpoint, tmp_path):
    engine.session().save(tmp_path / "arm.tenuto")
    other = tenuto.Engine(checkpoint, prompts={"template": "{instruction}", "negative": ""})
    with pytest.raises(tenuto.CorruptSnapshot, match="different config"):
        other.load(tmp_path / "arm.tenuto")


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.frames.append(state.frames.view()[0][1:]),
        lambda state: state.progress.commit({"ids": [], "start": 99}),
        lambda state: state.text.commit("words"),
        lambda state: state.anchor.commit(state.anchor.view()[::-1]),
        lambda state: state.negative_kv.truncate(0) or state.observed.allocate(),
        lambda state: state.observed.allocate() or state.observed.append(torch.zeros(16, 2, 2, 2)),
        lambda state: state.predicted.append(np.zeros(3)),
    ],
    ids=["frames", "progress", "text", "anchor", "attention", "observed", "predictions"],
)
def test_a_snapshot_that_no_call_could_have_left_is_refused(engine, tmp_path, damage):
    robot = engine.session()
    play(robot, [0])
    with patch.object(type(engine.model), "damage", verb(lambda _, s: damage(s)), create=True):
        robot.damage()
    robot.save(tmp_path / "robot")
    with pytest.raises(tenuto.CorruptSnapshot, match="not one that this model makes"):
        engine.load(tmp_path / "robot")
