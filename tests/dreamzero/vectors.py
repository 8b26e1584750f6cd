"""A tiny checkpoint in the real layout, and what upstream's code computes from it."""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file

LEFT = "observation/exterior_image_0_left"
RIGHT = "observation/exterior_image_1_left"
WRIST = "observation/wrist_image_left"
JOINTS = "observation/joint_position"
GRIPPER = "observation/gripper_position"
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

    def copy_checkpoint(self, folder, edit=None):
        """A writable copy with its own prompts.json; `edit` changes the action head's config."""
        shutil.copytree(self.checkpoint, folder, copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
        shutil.copyfile(self.prompts, folder / "prompts.json")
        if edit:
            config = json.loads((folder / "config.json").read_text())
            edit(config["action_head_cfg"]["config"])
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    def shrunk_checkpoint(self, folder, height=8, width=8):
        """The same weights over smaller views, for tests that need many calls."""
        self.copy_checkpoint(folder, lambda head: head["diffusion_model_cfg"].update(text_len=64))
        resize_views(folder, height, width)
        return folder

    def actions(self, index, setting=""):
        return self.episode[f"{index}.actions{setting}"]


def resize_views(folder, height, width):
    conf = folder / "experiment_cfg" / "conf.yaml"
    text = re.sub(r"(image_resolution_height): \d+", rf"\1: {height}", conf.read_text())
    conf.write_text(re.sub(r"(image_resolution_width): \d+", rf"\1: {width}", text))


def assert_within(actual, expected, tolerance=EPISODE_TOLERANCE):
    actual, expected = (torch.tensor(np.asarray(x)) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
