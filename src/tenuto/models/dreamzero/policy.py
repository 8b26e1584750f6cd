"""One call of the policy as a turn: remember the frames, prefill them, then denoise."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto.errors import InvalidInput, TenutoError
from tenuto.memory.sequence import pages_for
from tenuto.models.dreamzero import observation, sampling
from tenuto.models.dreamzero.dit import Pass, Registers
from tenuto.models.dreamzero.mp4 import write_mp4
from tenuto.models.dreamzero.networks import Networks
from tenuto.models.dreamzero.observation import RECENT_FRAMES, Observation
from tenuto.models.dreamzero.state import RobotState, check
from tenuto.models.dreamzero.vae import CHUNK_FRAMES
from tenuto.ops.model import Model, Turn, refuse_unknown, verb
from tenuto.ops.work import Call
from tenuto.state import CacheGroup, FixedState, LatentBuffer, PagedKV, PagePool

Reset = Literal["first", "language", "window"] | None


@dataclass(frozen=True, eq=False)
class Prediction:
    actions: NDArray[np.float32]
    """[24, 8]: for each step, seven joint positions and the gripper's."""
    latents: Tensor
    """[1, 16, frames, H, W]: two predicted frames, after the observed one if a window began."""
    reset: Reset
    """Why this call began a new window, if it did."""


class Request(NamedTuple):
    seen: Observation
    ids: list[int]
    seed: int


class _Window(NamedTuple):
    """What all the passes of one call are conditioned on."""

    branches: list[tuple[Tensor, PagedKV]]
    image: Tensor
    guide: Tensor


class DreamZero(Model):
    step_tokens = 16_384
    """Four robots' denoising steps at the real size."""

    def __init__(
        self,
        networks: Networks,
        schedule: str,
        kv_dtype: torch.dtype,
        keep_video: int,
        streaming_vae: bool,
    ) -> None:
        self._networks, self._config, dit = networks, networks.config, networks.dit
        self._schedule, self._keep_video, self._streaming_vae = schedule, keep_video, streaming_vae
        self._identity = networks.identity(kv_dtype, streaming_vae=streaming_vae)
        self._buffer_bytes = networks.buffer_bytes(streaming_vae)
        self.cache_groups = (CacheGroup(len(dit.blocks), dit.config.heads, dit.head_dim, kv_dtype),)
        self.cache_device = str(networks.device)
        # Upstream's client builds a dataclass from this, so it can take no other key.
        self.openpi_metadata = {
            "image_resolution": list(self._config.camera_size),
            "needs_wrist_camera": True,
            "n_external_cameras": 2,
            "needs_stereo_camera": False,
            "needs_session_id": True,
            "action_space": "joint_position",
        }

    @property
    def identity(self) -> Mapping[str, str]:
        return self._identity

    def new_state(self, pool: PagePool) -> RobotState:
        stream: dict[str, Any] = {
            "vae_caches": FixedState(),
            "vae_pending": LatentBuffer(),
            "vae_latents": LatentBuffer(self._config.block_frames),
        }
        return RobotState(
            frames=LatentBuffer(RECENT_FRAMES),
            progress=FixedState(),
            text=FixedState(),
            negative_text=FixedState(),
            anchor=FixedState(),
            kv=PagedKV(pool),
            negative_kv=PagedKV(pool),
            predicted=LatentBuffer(self._keep_video),
            **(stream if self._streaming_vae else {}),
        )

    def check_state(self, state: RobotState, /) -> None:
        check(state, self._networks, self._streaming_vae)

    def prepare(self, content: Any, /, **options: Any) -> Request:
        refuse_unknown("option", options, ["seed"])
        seed = sampling.SEED if options.get("seed") is None else options["seed"]
        if (
            isinstance(seed, bool)
            or not isinstance(seed, int | np.integer)
            or not 0 <= seed < 2**64
        ):
            raise InvalidInput(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r:.80}")
        seen = observation.parse(content, self._config)
        return Request(seen, self._networks.prompts.ids(seen.instruction), int(seed))

    def turn_bytes(self, request: Request, /) -> int:
        # In each branch: the clean block, the noisy one, and a copy of a shared last page.
        block = self._config.block_frames * self._config.frame_tokens
        pages = pages_for(2 * block + self._config.horizon + 1) + 1
        return 2 * pages * self.cache_groups[0].page_bytes + self._buffer_bytes

    def turn(self, state: RobotState, request: Request, /) -> Turn[Prediction]:
        state.frames.extend(request.seen.frames)
        frames = state.frames.view()
        reset, start = self._place(state.progress.view(), request.ids)
        if reset in ("first", "language"):
            yield from self._begin_instruction(state, request.ids)
        if self._streaming_vae:
            yield from self._feed_stream(state, frames[-1])
        if reset:
            state.kv.allocate()
            state.negative_kv.allocate()
            newest, cost = frames[-1], self._config.window_frames * self._config.frame_tokens
            state.anchor.commit((yield Call(self._networks.anchors, newest, cost=cost, key=newest)))

        image, guide, anchor = state.anchor.view()
        branches = [(state.text.view(), state.kv), (state.negative_text.view(), state.negative_kv)]
        window = _Window(branches, image, guide)
        clean = anchor if reset else (yield from self._observed_latents(state, frames))
        yield self._both_branches(window, clean, start - clean.shape[1])
        for _, kv in branches:
            kv.commit()

        sampler = yield from self._denoise(window, start, request)
        actions = observation.to_actions(sampler.actions, request.seen.state, self._config)
        if not np.isfinite(actions).all():
            raise TenutoError("the actions are not finite; check the weights and the dtypes")
        latents = torch.cat([anchor.float(), sampler.video], 1) if reset else sampler.video.clone()
        state.predicted.append(latents)
        state.progress.commit({"ids": request.ids, "start": start + self._config.block_frames})
        return Prediction(actions, latents[None], reset)

    @verb
    def video(
        self, state: RobotState, path: str | os.PathLike[str] | None = None
    ) -> Turn[NDArray[np.uint8]]:
        """The kept predictions as RGB frames, [frames, H, W, 3]; with a path, as an MP4 too."""
        windows: list[list[Tensor]] = []
        for latents in state.predicted.view():
            # The decoder takes a clip's first frame as a still, which a window's first is.
            if latents.shape[1] > self._config.block_frames or not windows:
                windows.append([])
            windows[-1].append(latents)
        if not windows:
            raise InvalidInput("this session holds no predicted video; send an observation first")
        clips = []
        for latents in (torch.cat(window, 1) for window in windows):
            cost = latents.shape[1] * self._config.frame_tokens
            clips.append((yield Call(self._networks.pictures, latents, cost=cost)))
        frames = np.concatenate(clips)
        if path is not None:
            write_mp4(path, frames)
        return frames

    @verb
    def clear_video(self, state: RobotState) -> None:
        """Forget the predictions so far. Later actions do not depend on them."""
        state.predicted.allocate(self._keep_video)

    def _place(self, progress: dict[str, Any] | None, ids: list[int]) -> tuple[Reset, int]:
        """Why the call begins a window, if it does, and the first frame that it predicts."""
        if progress is None:
            return "first", 1
        if progress["ids"] != ids:
            return "language", 1
        if progress["start"] >= self._config.window_frames:
            return "window", 1
        return None, progress["start"]

    def _begin_instruction(self, state: RobotState, ids: list[int]) -> Turn[None]:
        negative = self._networks.prompts.negative_ids
        for text, tokens in ((state.text, ids), (state.negative_text, negative)):
            text.commit((yield Call(self._networks.texts, tokens, cost=len(tokens), key=tokens)))
        self.clear_video(state)
        if self._streaming_vae:
            state.vae_caches.allocate()
            state.vae_pending.allocate()
            state.vae_latents.allocate(self._config.block_frames)

    def _feed_stream(self, state: RobotState, frame: Tensor) -> Turn[None]:
        state.vae_pending.append(frame)
        if len(state.vae_caches) and len(state.vae_pending) < CHUNK_FRAMES:
            return
        item = (torch.stack(state.vae_pending.view()), state.vae_caches.view() or [])
        latent, caches = yield Call(self._networks.chunks, item, cost=self._config.frame_tokens)
        state.vae_pending.allocate()
        state.vae_caches.commit(caches)
        state.vae_latents.append(latent)

    def _observed_latents(self, state: RobotState, frames: list[Tensor]) -> Turn[Tensor]:
        block = self._config.block_frames
        if self._streaming_vae:
            return torch.cat(_padded(state.vae_latents.view(), block), 1)
        a, b, c, d = _padded(frames, RECENT_FRAMES)
        clip = torch.stack([a, a, a, b, b, c, c, d, d])
        latents: Tensor = yield Call(
            self._networks.clips, clip, cost=(block + 1) * self._config.frame_tokens
        )
        return latents[:, -block:]

    def _denoise(self, window: _Window, start: int, request: Request) -> Turn[sampling.Sampler]:
        config, dit = self._config, self._networks.dit
        arm = observation.normalise_state(request.seen.state, config, dit.state_width)
        sampler = sampling.Sampler(
            sampling.noise(config.block_shape, request.seed),
            sampling.noise((config.horizon, dit.action_width), request.seed),
            self._schedule,
        )
        for time in sampler:
            registers = Registers(sampler.actions, torch.full((config.horizon,), time), arm)
            wanted, unwanted = yield self._both_branches(window, sampler.video, start, registers)
            for _, kv in window.branches:
                kv.discard()
            video = torch.lerp(unwanted.video.float(), wanted.video.float(), sampling.GUIDANCE)
            sampler.follow(video, wanted.actions)
        return sampler

    def _both_branches(
        self, window: _Window, latents: Tensor, start: int, registers: Registers | None = None
    ) -> Call:
        frames = latents.shape[1]
        # A window that is longer than its guide goes on with the guide's last frames.
        guide = window.guide[:, : start + frames][:, -frames:]
        times = torch.full((frames,), int(registers.times[0]) if registers else 0)
        passes = [
            Pass(latents, guide, times, start, text, window.image, kv, registers)
            for text, kv in window.branches
        ]
        tokens = frames * self._config.frame_tokens + (self._config.horizon + 1 if registers else 0)
        rows = [(kv, tokens) for _, kv in window.branches]
        return Call(self._networks.flows, passes, cost=2 * tokens, rows=rows)


def _padded(items: list[Tensor], length: int) -> list[Tensor]:
    return [items[0]] * (length - len(items)) + items
