"""From what a robot sends to what the model takes, and from the model's output to actions."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tenuto.errors import InvalidInput
from tenuto.models.dreamzero.checkpoint import STATE_PARTS, Config

CAMERAS = (
    "observation/exterior_image_0_left",
    "observation/exterior_image_1_left",
    "observation/wrist_image_left",
)
RECENT_FRAMES = 4
MAX_PROMPT_CHARACTERS = 10_000


@dataclass(frozen=True)
class Observation:
    frames: Tensor
    """The newest frames, at most four, each stitched from the cameras: uint8 [T, H, W, 3]."""
    state: NDArray[np.float64]
    """The joints and the gripper, as measured."""
    instruction: str


def parse(message: object, config: Config) -> Observation:
    """Check and copy an observation with OpenPI's keys. Other keys are ignored."""
    if not isinstance(message, Mapping):
        raise InvalidInput(
            f"DreamZero takes an observation, not {type(message).__name__}; send a dictionary "
            f"with {', '.join(CAMERAS)}, the arm's state and a prompt"
        )
    views = [_frames(message, camera, config.camera_size) for camera in CAMERAS]
    if len({len(view) for view in views}) > 1:
        counts = ", ".join(f"{key} has {len(v)}" for key, v in zip(CAMERAS, views, strict=True))
        raise InvalidInput(f"send as many frames from each camera: {counts}")
    parts = [_state(message, f"observation/{part}", size) for part, size in STATE_PARTS.items()]
    instruction = _required(message, "prompt", 'the instruction with every observation, or ""')
    if not isinstance(instruction, str):
        raise InvalidInput(f"prompt must be a string, not {type(instruction).__name__}")
    if len(instruction) > MAX_PROMPT_CHARACTERS:
        raise InvalidInput(
            f"prompt has {len(instruction):,} characters; send at most {MAX_PROMPT_CHARACTERS:,}"
        )
    left, right, wrist = (_resize(view[-RECENT_FRAMES:], config) for view in views)
    stitched = torch.cat([wrist.repeat_interleave(2, dim=2), torch.cat([left, right], 2)], 1)
    return Observation(stitched, np.concatenate(parts), instruction)


def _required(message: Mapping[Any, Any], key: str, wanted: str) -> Any:
    if key in message:
        return message[key]
    known = {*CAMERAS, *(f"observation/{part}" for part in STATE_PARTS), "prompt"}
    others = [other for other in islice(message, 50) if isinstance(other, str)]
    alike = get_close_matches(key, [other for other in others if other not in known], 1, 0.7)
    hint = f" (there is a {alike[0]!r})" if alike else ""
    raise InvalidInput(f"{key} is missing{hint}; send {wanted}")


def _array(message: Mapping[Any, Any], key: str, wanted: str) -> NDArray[Any]:
    value = _required(message, key, wanted)
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"{key} cannot be read as an array ({error}); send one") from error


def _frames(message: Mapping[Any, Any], key: str, size: tuple[int, int]) -> NDArray[np.uint8]:
    wanted = "uint8 RGB of shape [{0}, {1}, 3] or [frames, {0}, {1}, 3]".format(*size)
    frames = _array(message, key, f"that camera's image as {wanted}")
    shaped = frames.ndim in (3, 4) and frames.shape[-3:] == (*size, 3) and frames.size
    if frames.dtype != np.uint8 or not shaped:
        raise InvalidInput(f"{key} is {frames.dtype} of shape {list(frames.shape)}; send {wanted}")
    return frames.reshape(-1, *size, 3)


def _state(message: Mapping[Any, Any], key: str, size: int) -> NDArray[np.float64]:
    values = np.atleast_1d(_array(message, key, f"what the arm measures, of shape [{size}]"))
    if values.dtype.kind not in "fiu" or values.shape not in ((size,), (1, size)):
        raise InvalidInput(
            f"{key} is {values.dtype} of shape {list(values.shape)}; send numbers of shape [{size}]"
        )
    state = values.astype(np.float64).reshape(size)
    if not (np.abs(state) <= np.finfo(np.float32).max).all():
        raise InvalidInput(f"{key} is {state.tolist()}; send finite numbers")
    return state


def _resize(frames: NDArray[np.uint8], config: Config) -> Tensor:
    height, width = (int(config.crop * side) for side in config.camera_size)
    top, left = round((frames.shape[1] - height) / 2), round((frames.shape[2] - width) / 2)
    cropped = torch.from_numpy(frames[:, top : top + height, left : left + width].copy())
    planes = cropped.permute(0, 3, 1, 2).float() / 255
    resized = F.interpolate(planes, config.view_size, mode="bilinear", antialias=True)
    # Truncated, not rounded, as in training.
    return (resized * 255).to(torch.uint8).permute(0, 2, 3, 1)


def to_pixels(frames: Tensor) -> Tensor:
    """uint8 [T, H, W, 3] to [3, T, H, W] in [-1, 1]."""
    return (frames.permute(3, 0, 1, 2).contiguous().float() / 255 - 0.5) / 0.5


def normalise_state(state: NDArray[np.float64], config: Config, width: int) -> Tensor:
    low, high = np.array(config.state_range)
    spread = high != low
    scaled = np.where(spread, 2 * (state - low) / np.where(spread, high - low, 1) - 1, state)
    return F.pad(torch.from_numpy(scaled.clip(-1, 1)).float(), (0, width - len(state)))


def to_actions(output: Tensor, state: NDArray[np.float64], config: Config) -> NDArray[np.float32]:
    """The denoised [horizon, action width] to targets for the joints and the gripper."""
    low, high = np.array(config.action_range)
    scaled = (output[:, : len(low)].double().numpy() + 1) / 2 * (high - low) + low
    actions: NDArray[np.float32] = (scaled + np.where(config.relative, state, 0)).astype(np.float32)
    return actions
