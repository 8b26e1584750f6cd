from dataclasses import replace

import numpy as np
import pytest
import torch

from tenuto.errors import InvalidInput
from tenuto.models.dreamzero.checkpoint import read_config
from tenuto.models.dreamzero.observation import normalise_state, parse, to_actions
from tenuto.models.dreamzero.prompts import Prompts
from tests.dreamzero.checkpoints import GRIPPER, JOINTS, LEFT, RIGHT, WRIST, observe
from tests.dreamzero.vectors import assert_within


@pytest.fixture(scope="module")
def config(checkpoint):
    return read_config(checkpoint)


@pytest.fixture(scope="module")
def prompts(checkpoint):
    return Prompts(checkpoint, None, 512)


@pytest.mark.parametrize("index", [0, 2, 7, 12])
def test_frames_state_and_prompt_become_what_upstream_makes_of_them(vectors, networks, index):
    expected = {name: vectors.transform[f"{index}.{name}"] for name in ("stitched", "ids", "mask")}
    seen = parse(vectors.observation(index), networks.config)
    assert torch.equal(seen.frames, expected["stitched"][-len(seen.frames) :])
    state = normalise_state(seen.state, networks.config, 64)
    assert_within(state, vectors.transform[f"{index}.state"][0, 0].float(), 1e-6)
    ids = expected["ids"][expected["mask"].bool()]
    assert networks.prompts.ids(seen.instruction) == ids.tolist()


def test_the_negative_prompt_has_upstreams_tokens(vectors, networks):
    ids = vectors.transform["negative.ids"][vectors.transform["negative.mask"].bool()]
    assert networks.prompts.negative_ids == ids.tolist()


def test_frames_at_the_real_models_size_are_within_a_grey_level(vectors, networks):
    (frame,) = parse(vectors.observation(0), replace(networks.config, view_size=(176, 320))).frames
    assert_within(frame[::3, ::7].int(), vectors.transform["0.stitched_real_size"].int(), 1)


def test_raw_actions_are_rescaled_and_offset_as_upstream_does(vectors, networks):
    state = parse(vectors.observation(2), networks.config).state
    actions = to_actions(vectors.episode["2.raw_actions"][0], state, networks.config)
    assert_within(actions, vectors.episode["2.actions"], 1e-6)


def test_a_state_with_no_range_is_only_clamped(config):
    config = replace(config, state_range=([0.0] * 8, [0.0] * 8))
    assert normalise_state(np.array([0.5, -3] * 4), config, 8).tolist() == [0.5, -1] * 4


@pytest.mark.parametrize("key", [LEFT, JOINTS, GRIPPER, "prompt"])
def test_an_absent_or_misspelt_key_is_refused(config, key):
    message = observe(0)
    value = message.pop(key)
    with pytest.raises(InvalidInput, match=f"{key} is missing; send"):
        parse(message, config)
    with pytest.raises(InvalidInput, match=f"{key} is missing .there is a '{key}s'"):
        parse(message | {key + "s": value}, config)


def test_lists_scalars_tensors_and_flipped_views_are_taken(config):
    plain = observe(1)
    varied = plain | {
        JOINTS: [plain[JOINTS].tolist()],
        GRIPPER: plain[GRIPPER][0],
        LEFT: torch.from_numpy(plain[LEFT]),
        RIGHT: plain[RIGHT][..., ::-1].copy()[..., ::-1],
        WRIST: list(plain[WRIST]),
        "observation/cartesian_position": None,
    }
    expected, seen = parse(plain, config), parse(varied, config)
    assert torch.equal(seen.frames, expected.frames)
    assert seen.state.tolist() == expected.state.tolist()


def test_a_prompt_that_the_model_would_not_read_to_its_end_is_refused(prompts):
    room = 512 - len(prompts.ids("a")) + 1
    assert len(prompts.ids("a" * room)) == 512
    with pytest.raises(InvalidInput, match="513 tokens, and the model reads 512"):
        prompts.ids("a" * (room + 1))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (LEFT, np.zeros((224, 224, 3), np.uint8)),
        (LEFT, np.zeros((3, 180, 320), np.uint8)),
        (RIGHT, np.zeros((180, 320, 3), np.float32)),
        (RIGHT, np.zeros((0, 180, 320, 3), np.uint8)),
        (WRIST, np.zeros((2, 180, 320, 3), np.uint8)),
        (WRIST, None),
        (JOINTS, np.zeros(8)),
        (JOINTS, [0, 0, 0, np.nan, 0, 0, 0]),
        (JOINTS, [[0], [0, 0]]),
        (JOINTS, [1e300] * 7),
        (GRIPPER, np.inf),
        (GRIPPER, "open"),
        ("prompt", 7),
        pytest.param("prompt", "a" * 10_001, id="long-prompt"),
    ],
)
def test_a_bad_field_is_named(config, key, value):
    with pytest.raises(InvalidInput, match=key):
        parse(observe(0) | {key: value}, config)


def test_text_in_place_of_an_observation_is_refused(config):
    with pytest.raises(InvalidInput, match="takes an observation, not str"):
        parse("Pick up the cup", config)
