"""The whole policy, through the library, against upstream's episode."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

import tenuto
from tenuto.models import dreamzero
from tenuto.models.dreamzero import observation
from tests.dreamzero.checkpoints import copy_checkpoint, observe
from tests.dreamzero.test_mp4 import read_mp4
from tests.dreamzero.vectors import assert_within

RUNS = [(0, 1, 2, 3, 4, 5, 6, 7), (9, 10), (11, 12, 13)]
"""The episode's messages, split where it starts from a new session's state."""


@pytest.fixture
def engine(vectors):
    with tenuto.Engine(vectors.checkpoint, prompts=vectors.prompts) as engine:
        yield engine


def play_together(engine, vectors):
    """Each message's index and reply, with the runs as robots that share batches."""
    sessions = [engine.session() for _ in RUNS]
    for call in range(len(RUNS[0])):
        due = [
            (session, run[call]) for session, run in zip(sessions, RUNS, strict=True) if run[call:]
        ]
        replies = engine.send_all([(session, vectors.observation(i)) for session, i in due])
        yield from zip([index for _, index in due], replies, strict=True)


def watch_passes(engine):
    """A list that receives each of the DiT's passes."""
    passes = []
    engine.model._networks.dit.register_forward_pre_hook(lambda _, args: passes.append(args[0]))
    return passes


def test_the_episode_matches_upstream(vectors, monkeypatch):
    to_actions = Mock(wraps=observation.to_actions)
    monkeypatch.setattr(observation, "to_actions", to_actions)
    with tenuto.Engine(vectors.checkpoint, prompts=vectors.prompts) as engine:
        passes = watch_passes(engine)
        for index, message in enumerate(vectors.messages):
            if message["endpoint"] == "reset":
                engine.session("one").reset()
                continue
            session = engine.session(message["session_id"])
            reply = session.send(vectors.observation(index))
            assert reply.reset == message["expect"]["reset"]
            assert_within(reply.actions, vectors.actions(index))
            assert_within(reply.latents, vectors.episode[f"{index}.video"])
            assert_within(to_actions.call_args[0][0], vectors.episode[f"{index}.raw_actions"][0])
            assert_within(passes[-9].latents, vectors.episode[f"{index}.prefill"][0])
            for cache in ("kv", "negative_kv"):  # Only the observed frames were kept.
                assert len(session.view(cache)[0][0]) == 24 * message["expect"]["start"]


@pytest.mark.parametrize("schedule", ["all16", "dynamic"])
def test_the_other_schedules_match_upstream(vectors, schedule):
    with tenuto.Engine(vectors.checkpoint, prompts=vectors.prompts, schedule=schedule) as engine:
        for index, reply in play_together(engine, vectors):
            assert_within(reply.actions, vectors.actions(index, f"_{schedule}"))


def test_the_dynamic_schedule_runs_upstreams_steps(vectors):
    with tenuto.Engine(vectors.checkpoint, prompts=vectors.prompts, schedule="dynamic") as engine:
        robot, passes = engine.session(), watch_passes(engine)
        for index in RUNS[2]:
            passes.clear()
            robot.send(vectors.observation(index))
            expected = vectors.scheduler["timesteps"][
                vectors.messages[index]["expect"]["dynamic_steps"]
            ]
            assert [one.time for one in passes[1:]] == expected.tolist()


def test_a_window_longer_than_its_guide_matches_upstream(vectors, tmp_path):
    def lengthen(head):
        head["diffusion_model_cfg"]["max_chunk_size"] = 5

    folder = copy_checkpoint(vectors.checkpoint, tmp_path / "copy", lengthen)
    with tenuto.Engine(folder, prompts=vectors.prompts) as engine:
        for index, reply in play_together(engine, vectors):
            assert_within(reply.actions, vectors.actions(index, "_window11"))


def test_bfloat16_stays_near_float32(vectors):
    with tenuto.Engine(vectors.checkpoint, prompts=vectors.prompts, dtype="bfloat16") as engine:
        robot = engine.session()
        for index in (0, 1):
            assert_within(
                robot.send(vectors.observation(index)).actions, vectors.actions(index), 0.1
            )
        assert robot.view("kv")[0][0].dtype == torch.bfloat16


def test_the_seed_changes_the_actions_and_not_what_is_remembered(quick_model):
    engine = tenuto.Engine(quick_model)
    robot, seeded = engine.session(), engine.session()
    gap = seeded.send(observe(0), seed=7).actions - robot.send(observe(0)).actions
    assert np.abs(gap).max() > 0.05
    assert_within(seeded.send(observe(1), seed=1140).actions, robot.send(observe(1)).actions, 0)


def test_video_outlives_a_window_but_not_an_instruction(quick_model, tmp_path):
    robot = tenuto.Engine(quick_model).session()
    lengths = []
    for index in range(8):
        robot.send(observe(index))
        lengths.append(len(robot.video()))
    # Four calls are kept. A clip's first latent is one frame, and each later one is four.
    assert lengths == [9, 17, 25, 33, 21 + 9, 13 + 17, 9, 17]
    assert robot.turns == 8
    frames = robot.video(tmp_path / "out.mp4")
    assert read_mp4(tmp_path / "out.mp4").shape == frames.shape == (17, 16, 16, 3)


def test_video_is_the_decoded_predictions(quick_model):
    robot = tenuto.Engine(quick_model).session()
    pixels = quick_model._networks.vae.decode(robot.send(observe(0)).latents)[0]
    assert_within(robot.video().astype(np.float32), (pixels.permute(1, 2, 3, 0) + 1) * 127.5, 0.6)


def test_clearing_the_video_leaves_the_actions_alone(quick_model):
    robot = tenuto.Engine(quick_model).session()
    robot.send(observe(0))
    twin = robot.fork()
    robot.clear_video()
    with pytest.raises(tenuto.InvalidInput, match="no predicted video"):
        robot.video()
    assert_within(robot.send(observe(1)).actions, twin.send(observe(1)).actions, 0)
    assert len(robot.video()) == 5


def test_the_streaming_vae_encodes_every_fourth_newest_frame(vectors, networks):
    model = dreamzero.load(vectors.checkpoint, prompts=vectors.prompts, streaming_vae=True)
    robot, newest, counts = tenuto.Engine(model).session(), [], []
    for index in range(6):
        reply = robot.send(vectors.observation(index))
        newest.append(robot.view("frames")[-1])
        counts.append((len(robot.view("vae_pending")), len(robot.view("vae_latents"))))
        # Only a call that prefills its own anchor is the same as upstream's.
        same = np.abs(reply.actions - vectors.actions(index).numpy()).max() < 2e-4
        assert same == bool(reply.reset)
    assert counts == [(0, 1), (1, 1), (2, 1), (3, 1), (0, 2), (1, 2)]
    (whole,) = networks.clips([torch.stack(newest[:5])])
    assert_within(torch.cat(robot.view("vae_latents"), 1), whole, 1e-5)

    assert robot.send(vectors.observation(6)).reset == "language"
    assert (len(robot.view("vae_pending")), len(robot.view("vae_latents"))) == (0, 1)


@pytest.mark.parametrize(
    "option",
    [
        {"schedule": "mask9"},
        {"dtype": "int8"},
        {"kv_dtype": torch.float64},
        {"keep_video": 0},
        {"streaming_vae": "yes"},
        {"steps": 4},
    ],
)
def test_a_bad_engine_option_is_named(checkpoint, option):
    with pytest.raises(tenuto.InvalidInput, match=next(iter(option))):
        tenuto.Engine(checkpoint, **option)


@pytest.mark.parametrize("option", [{"seed": -1}, {"seed": 1.5}, {"temperature": 0}])
def test_a_bad_call_option_is_named(quick_model, option):
    with pytest.raises(tenuto.InvalidInput, match=next(iter(option))):
        tenuto.Engine(quick_model).session().send(observe(0), **option)
