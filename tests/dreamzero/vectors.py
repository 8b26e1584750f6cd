"""A tiny checkpoint in the real layout, and what upstream's code computes from it."""

import json

import numpy as np
import torch
from safetensors.torch import load_file

from tests.dreamzero.checkpoints import GRIPPER, JOINTS, LEFT, RIGHT, WRIST

EPISODE_TOLERANCE = 2e-4


class Vectors:
    def __init__(self, folder):
        self.checkpoint = folder / "checkpoint"
        self.prompts = folder / "prompts.json"
        self.transform, self.encoders, self.scheduler, self.dit, self.episode, frames = (
            load_file(folder / f"{name}.safetensors")
            for name in ("transform", "encoders", "scheduler", "dit", "episode", "frames")
        )
        self.dit_cases, self.messages, self.wire = (
            json.loads((folder / f"{name}.json").read_text()) for name in ("dit", "episode", "wire")
        )
        self.frames = frames["small"].numpy().repeat(5, -3).repeat(5, -2)

    def observation(self, index, **changes):
        message = self.messages[index]
        frames = self.frames[message["frames"]]
        return {
            **{key: frames[..., i, :, :, :].copy() for i, key in enumerate((LEFT, RIGHT, WRIST))},
            JOINTS: np.array(message["joint_position"], np.float32),
            GRIPPER: np.array(message["gripper_position"], np.float32),
            "prompt": message["prompt"],
            **changes,
        }

    def actions(self, index, setting=""):
        return self.episode[f"{index}.actions{setting}"]


def assert_within(actual, expected, tolerance=EPISODE_TOLERANCE):
    actual, expected = (torch.tensor(np.asarray(x)) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
