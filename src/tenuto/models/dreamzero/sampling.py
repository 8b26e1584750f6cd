"""From noise to video and actions in 16 steps, of which a schedule lets the DiT skip some."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from torch import Tensor

STEPS = 16
SHIFT = 5
GUIDANCE = 5
SEED = 1140

_MASKS = {
    "mask5": (0, 1, 2, 7, 12),
    "mask6": (0, 1, 5, 10, 14, 15),
    "mask7": (0, 1, 2, 6, 10, 14, 15),
    "mask8": (0, 1, 2, 6, 10, 13, 14, 15),
    "all16": tuple(range(STEPS)),
}
SCHEDULES = (*_MASKS, "dynamic")


def noise(shape: tuple[int, ...], seed: int) -> Tensor:
    """Drawn on the CPU in float32, so that a seed means the same on every device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def new_solver() -> Any:
    solver: Any = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=1.0
    )
    grid = 0.999 * (1 - np.arange(STEPS) / STEPS)
    solver.set_timesteps(sigmas=SHIFT * grid / (1 + (SHIFT - 1) * grid))
    solver.set_begin_index(0)
    return solver


class Sampler:
    """Iterate for the timesteps at which to run the DiT, and `follow` the flows it gives.

    The solver is linear, so a sample is a weighted sum of the noise and the flows so far. It runs
    on those few weights, on the host, and the sum is taken wherever the tensors are.
    """

    def __init__(self, video: Tensor, actions: Tensor, schedule: str) -> None:
        self.video, self.actions = video, actions
        self._schedule = schedule
        self._solver = new_solver()
        self._step = 0
        self._terms = [_flat(video, actions)]
        self._one_hot = torch.eye(1 + STEPS, dtype=torch.float64)[:, None]
        self._weights = self._one_hot[0]
        self._last_flow: Tensor | None = None

    def __iter__(self) -> Iterator[int]:
        while self._step < STEPS:
            yield int(self._solver.timesteps[self._step])

    def follow(self, video_flow: Tensor, action_flow: Tensor) -> None:
        """Take this step, and with the same flows those that the schedule skips after it."""
        flow = self._one_hot[len(self._terms)]
        self._terms.append(_flat(video_flow, action_flow))
        video_flow = video_flow.flatten()
        stop = self._next_step(video_flow)
        for timestep in self._solver.timesteps[self._step : stop]:
            self._weights = self._solver.step(flow, timestep, self._weights).prev_sample
        self._step, self._last_flow = stop, video_flow

        sample = torch.zeros_like(self._terms[0])
        for weight, term in zip(self._weights[0].tolist(), self._terms, strict=False):
            sample.add_(term, alpha=weight)
        video, actions = sample.split([self.video.numel(), self.actions.numel()])
        self.video, self.actions = video.view_as(self.video), actions.view_as(self.actions)

    def _next_step(self, flow: Tensor) -> int:
        if self._schedule in _MASKS:
            return next((step for step in _MASKS[self._schedule] if step > self._step), STEPS)
        if self._last_flow is None:
            return self._step + 1
        likeness = F.cosine_similarity(flow, self._last_flow, dim=0).item()
        return self._step + 1 + (4 if likeness > 0.95 else 2 if likeness > 0.93 else 0)


def _flat(video: Tensor, actions: Tensor) -> Tensor:
    return torch.cat([video.flatten().float(), actions.flatten().float()])
