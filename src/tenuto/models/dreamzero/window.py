"""The DiT's passes over one robot's window, as work for a turn to yield."""

from typing import Self

import torch
from torch import Tensor

from tenuto.models.dreamzero.cache import BranchCaches
from tenuto.models.dreamzero.dit import Pass, Registers
from tenuto.models.dreamzero.layers import Conditions
from tenuto.models.dreamzero.networks import Networks
from tenuto.models.dreamzero.state import RobotState
from tenuto.ops.model import Turn
from tenuto.ops.work import Call
from tenuto.state import LatentBuffer, PagedKV


class Window:
    """It lasts for one call. Latents are [16, frames, H, W], on the networks' device."""

    def __init__(
        self, networks: Networks, caches: list[PagedKV], conditions: list[Conditions], guide: Tensor
    ) -> None:
        self._networks, self._frame_tokens = networks, networks.config.frame_tokens
        self._caches, self._conditions, self._guide = caches, conditions, guide

    @classmethod
    def open(
        cls, networks: Networks, state: RobotState, image: Tensor, guide: Tensor
    ) -> Turn[Self]:
        texts = torch.stack([state.text.view(), state.negative_text.view()])
        conditions = yield Call(networks.conditions, (texts, image), cost=texts.shape[1])
        return cls(networks, [state.kv, state.negative_kv], conditions, guide)

    def catch_up(self, frames: int, observed: LatentBuffer) -> Turn[None]:
        """Make the caches hold this many frames, by replaying `observed` if they do not."""
        if all(len(cache) == frames * self._frame_tokens for cache in self._caches):
            return
        for cache in self._caches:
            cache.allocate()
        # In the same groups as before: the frames of one prefill see each other.
        for latents in observed.view():
            yield from self.prefill(self._networks.upload(latents))

    def prefill(self, latents: Tensor) -> Turn[None]:
        """Add observed frames to the caches."""
        one = self._pass(latents, len(self._caches[0]) // self._frame_tokens)
        tokens = latents.shape[1] * self._frame_tokens
        rows = [(cache, tokens) for cache in self._caches]
        yield Call(self._networks.flows, one, cost=len(rows) * tokens, rows=rows)
        for cache in self._caches:
            cache.commit()

    def step(self, latents: Tensor, start: int, time: int, registers: Registers) -> Call:
        """Gives the flows of noisy frames and actions, and leaves the caches as they are."""
        one = self._pass(latents, start)._replace(time=time, registers=registers)
        tokens = latents.shape[1] * self._frame_tokens + len(registers.actions) + 1
        return Call(self._networks.flows, one, cost=len(self._caches) * tokens)

    def _pass(self, latents: Tensor, start: int) -> Pass:
        frames = latents.shape[1]
        # A window that is longer than its guide goes on with the guide's last frames.
        guide = self._guide[:, : start + frames][:, -frames:]
        return Pass(latents, guide, start, self._conditions, BranchCaches(self._caches))
