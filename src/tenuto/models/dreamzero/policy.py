"""One call of the policy as a turn: remember the frames, prefill them, then denoise."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto.errors import InvalidInput, TenutoError
from tenuto.identity import digest
from tenuto.memory.sequence import pages_for
from tenuto.models.dreamzero import observation, sampling
from tenuto.models.dreamzero.dit import Registers
from tenuto.models.dreamzero.mp4 import write_mp4
from tenuto.models.dreamzero.networks import Networks
from tenuto.models.dreamzero.observation import RECENT_FRAMES, Observation
from tenuto.models.dreamzero.state import RobotState, can_replay, check
from tenuto.models.dreamzero.window import Window
from tenuto.models.wan.vae import CHUNK_FRAMES
from tenuto.ops.migration import StoredState
from tenuto.ops.model import Model, Turn, prepared_by, refuse_unknown, verb
from tenuto.ops.work import BackgroundJob, Call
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
    digest: str
    """Of all the rest."""


class DreamZero(Model):
    step_tokens = 4096
    """One robot's denoising step at the real size."""
    store_cache = False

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
        self._other_bytes = networks.buffer_bytes(streaming_vae) + networks.condition_bytes()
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
            observed=LatentBuffer(),
            kv=PagedKV(pool),
            negative_kv=PagedKV(pool),
            last_call=FixedState(),
            predicted=LatentBuffer(self._keep_video),
            **(stream if self._streaming_vae else {}),
        )

    def check_state(self, state: RobotState, /) -> None:
        check(state, self._networks, self._streaming_vae)

    def derived(self, state: RobotState, /) -> Collection[str]:
        return ("kv", "negative_kv") if can_replay(state, self._config) else ()

    def migrate(self, state: RobotState, stored: StoredState, /) -> None:
        if stored.changed != {"dtype"}:
            raise ValueError("other networks encoded its observations, so only a dtype can change")
        super().migrate(state, stored)
        if state.progress.view():
            dtype = self._networks.dtype
            for text in (state.text, state.negative_text):
                text.commit(text.view().to(dtype))
            state.anchor.commit(tuple(each.to(dtype) for each in state.anchor.view()))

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
        ids = self._networks.prompts.ids(seen.instruction)
        return Request(seen, ids, int(seed), digest([seen.frames, seen.state, ids, seed]).hex())

    def turn_bytes(self, request: Request, /) -> int:
        # In each branch: the observed block, and a copy of a shared last page.
        pages = pages_for(self._config.block_frames * self._config.frame_tokens) + 1
        return 2 * pages * self.cache_groups[0].page_bytes + self._other_bytes

    def turn(self, state: RobotState, request: Request, /) -> Turn[Prediction]:
        networks, config = self._networks, self._config
        state.frames.extend(request.seen.frames)
        frames = state.frames.view()
        reset, start = self._place(state.progress.view(), request.ids)
        if reset in ("first", "language"):
            yield from self._begin_instruction(state, request.ids)
        if self._streaming_vae:
            yield from self._feed_stream(state, frames[-1])

        if reset:
            state.observed.allocate()
            cost = config.window_frames * config.frame_tokens
            shared = yield Call(networks.anchors, frames[-1], cost=cost, key=frames[-1])
            image, guide, observed = shared.view()
        else:
            image, guide, _ = map(networks.upload, state.anchor.view())
            observed = yield from self._encode_observed(state, frames)
        window = yield from Window.open(networks, state, image, guide)
        yield from window.catch_up(start - observed.shape[1], state.observed)
        yield from window.prefill(observed)
        sampler = yield from self._denoise(window, start, request)

        made = sampler.actions, sampler.video, observed, image, guide
        denoised, video, observed, image, guide = networks.download(*made)
        actions = observation.to_actions(denoised, request.seen.state, config)
        if not np.isfinite(actions).all():
            raise TenutoError("the actions are not finite; check the weights and the dtypes")
        if reset:
            del shared  # Kept until now for forks that see the same frame.
            state.anchor.commit((image, guide, observed))
        latents = torch.cat([observed.float(), video] if reset else [video], 1)
        state.observed.append(observed)
        state.predicted.append(latents)
        state.progress.commit({"ids": request.ids, "start": start + config.block_frames})
        state.last_call.commit({"digest": request.digest, "actions": actions})
        return Prediction(actions, latents[None], reset)

    @verb
    @prepared_by(prepare)
    def repeat(self, state: RobotState, request: Request) -> NDArray[np.float32] | None:
        """The latest call's actions, if it had the same observation and seed."""
        last = state.last_call.view()
        return np.array(last["actions"]) if last and last["digest"] == request.digest else None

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
            yield BackgroundJob(partial(write_mp4, path, frames))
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

    def _encode_observed(self, state: RobotState, frames: list[Tensor]) -> Turn[Tensor]:
        block = self._config.block_frames
        if self._streaming_vae:
            return self._networks.upload(torch.cat(_padded(state.vae_latents.view(), block), 1))
        a, b, c, d = _padded(frames, RECENT_FRAMES)
        clip = torch.stack([a, a, a, b, b, c, c, d, d])
        latents: Tensor = yield Call(
            self._networks.clips, clip, cost=(block + 1) * self._config.frame_tokens
        )
        return latents[:, -block:]

    def _denoise(self, window: Window, start: int, request: Request) -> Turn[sampling.Sampler]:
        config, dit, upload = self._config, self._networks.dit, self._networks.upload
        arm = upload(observation.normalise_state(request.seen.state, config, dit.state_width))
        sampler = sampling.Sampler(
            upload(sampling.noise(config.block_shape, request.seed)),
            upload(sampling.noise((config.horizon, dit.action_width), request.seed)),
            self._schedule,
        )
        for time in sampler:
            flows = yield window.step(sampler.video, start, time, Registers(sampler.actions, arm))
            wanted, unwanted = flows.video.float()
            sampler.follow(torch.lerp(unwanted, wanted, sampling.GUIDANCE), flows.actions[0])
        return sampler


def _padded(items: list[Tensor], length: int) -> list[Tensor]:
    return [items[0]] * (length - len(items)) + items
