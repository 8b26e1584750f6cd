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
from tests.dreamzero.vectors import LEFT, assert_within


@pytest.fixture
def engine(quick_model):
    with tenuto.Engine(quick_model, memory="64MiB") as engine:
        yield engine
        engine._runtime.pool.audit()


@pytest.fixture(scope="module")
def unbroken(vectors, quick_model):
    return play(tenuto.Engine(quick_model).session(), vectors, range(8))


def play(session, vectors, indices):
    return [session.send(vectors.observation(index)).actions.tolist() for index in indices]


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
def test_a_call_that_fails_at_any_step_changes_nothing(vectors, engine, unbroken, index):
    robot = engine.session()
    play(robot, vectors, range(index))
    before = engine.stats().resident_bytes
    with pytest.raises(tenuto.InvalidInput, match=LEFT):
        robot.send(vectors.observation(12) | {LEFT: np.zeros((90, 160, 3), np.uint8)})
    for number in range(6):  # The prefill and five denoising steps.
        with at_dit_pass(engine.model, number, fail), pytest.raises(RuntimeError):
            robot.send(vectors.observation(12, prompt=vectors.messages[index]["prompt"]))
        assert (robot.turns, engine.stats().resident_bytes) == (index, before)
    assert play(robot, vectors, [index, index + 1]) == unbroken[index : index + 2]


def test_a_call_cancelled_at_any_step_changes_nothing(vectors, quick_model, unbroken):
    async def main():
        loop = asyncio.get_running_loop()
        async with tenuto.AsyncEngine(quick_model) as engine:
            robot = await engine.session()
            await robot.send(vectors.observation(0))
            before = (await engine.stats()).resident_bytes
            for number in range(6):
                call = asyncio.ensure_future(robot.send(vectors.observation(3)))
                with at_dit_pass(
                    quick_model, number, lambda c=call: loop.call_soon_threadsafe(c.cancel)
                ):
                    await asyncio.wait([call])
                assert call.cancelled()
                assert (robot.turns, (await engine.stats()).resident_bytes) == (1, before)
            return (await robot.send(vectors.observation(1))).actions.tolist()

    assert asyncio.run(main()) == unbroken[1]


def test_actions_that_are_not_finite_never_reach_the_robot(vectors, engine):
    decoder = engine.model._networks.dit.action_decoder
    robot = engine.session()
    with (
        decoder.register_forward_hook(lambda _, __, flow: flow * np.nan),
        pytest.raises(tenuto.TenutoError, match="not finite"),
    ):
        robot.send(vectors.observation(0))
    assert robot.turns == 0


def test_fork_and_rewind_replay_the_same_actions(vectors, engine, unbroken):
    robot = engine.session()
    play(robot, vectors, range(2))
    before = engine.stats().resident_bytes
    twin, other = robot.fork(), robot.fork()
    assert engine.stats().resident_bytes == before
    for index in range(2, 7):
        other.send(vectors.observation(12, prompt=vectors.messages[0]["prompt"]))
        assert play(robot, vectors, [index]) == play(twin, vectors, [index]) == [unbroken[index]]
    robot.rewind(to=3)  # Back over a new instruction and a new window.
    assert play(robot, vectors, range(3, 8)) == unbroken[3:]


def test_changing_an_input_or_a_reply_leaves_the_session_alone(vectors, engine, unbroken):
    robot, sent = engine.session(), vectors.observation(0)
    reply = robot.send(sent)
    video = robot.video()
    sent[LEFT][:] = 0
    reply.latents.zero_()
    assert np.array_equal(robot.video(), video)
    assert play(robot, vectors, [1]) == unbroken[1:2]


def test_an_instruction_is_encoded_once_whatever_the_seed(vectors, engine):
    encoded = []
    encoder = engine.model._networks.text_encoder.model
    with encoder.register_forward_hook(lambda *_: encoded.append(1)):
        robots = [engine.session() for _ in range(4)]
        engine.send_all(
            [(robot, vectors.observation(i), {"seed": i}) for i, robot in enumerate(robots[:3])]
        )
        robots[3].send(vectors.observation(0, prompt="PUT the  brush into the pan"))
        assert len(encoded) == 2  # It and the negative prompt.
        text_bytes = robots[0].view("text").nbytes
        apart = sum(robot.nbytes for robot in robots)
        assert apart - engine.stats().resident_bytes >= 3 * 2 * text_bytes
        engine.session(tenant="other").send(vectors.observation(0))
        assert len(encoded) == 4


@pytest.mark.parametrize("streaming_vae", [False, True])
def test_a_sessions_bytes_level_off_and_stay_under_the_estimate(
    vectors, shrunk_checkpoint, streaming_vae
):
    options = {"keep_video": 4, "schedule": "mask5", "streaming_vae": streaming_vae}
    with tenuto.Engine(shrunk_checkpoint, keep_turns=2, **options) as engine:
        robot, sizes = engine.session(), [0]
        estimate = engine.model.turn_bytes(engine.model.prepare(vectors.observation(1)))
        copies, copied = count_copies(engine), []
        for call in range(24):
            copies.clear()
            robot.send(vectors.observation(call % 5))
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


def test_robots_that_share_stored_pages_fit_a_budget_that_holds_one(vectors, quick_model, unbroken):
    with tenuto.Engine(quick_model, memory="200KiB") as engine:
        robots = [engine.session(str(number)) for number in range(4)]
        for index in range(2):
            replies = engine.send_all([(robot, vectors.observation(index)) for robot in robots])
            for reply in replies:
                assert_within(reply.actions, np.float32(unbroken[index]))


def test_a_snapshot_made_with_other_prompts_is_refused(
    vectors, engine, shrunk_checkpoint, tmp_path
):
    engine.session().save(tmp_path / "arm.tenuto")
    other = tenuto.Engine(shrunk_checkpoint, prompts={"template": "{instruction}", "negative": ""})
    with pytest.raises(tenuto.CorruptSnapshot, match="different config"):
        other.load(tmp_path / "arm.tenuto")


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.frames.append(state.frames.view()[0][1:]),
        lambda state: state.progress.commit({"ids": [], "start": 99}),
        lambda state: state.text.commit("words"),
        lambda state: state.anchor.commit(state.anchor.view()[::-1]),
        lambda state: state.negative_kv.allocate(),
        lambda state: state.predicted.append(np.zeros(3)),
    ],
    ids=["frames", "progress", "text", "anchor", "attention", "predictions"],
)
def test_a_snapshot_that_no_call_could_have_left_is_refused(vectors, engine, tmp_path, damage):
    robot = engine.session()
    play(robot, vectors, [0])
    with patch.object(type(engine.model), "damage", verb(lambda _, s: damage(s)), create=True):
        robot.damage()
    robot.save(tmp_path / "robot")
    with pytest.raises(tenuto.CorruptSnapshot, match="not one that this model makes"):
        engine.load(tmp_path / "robot")
