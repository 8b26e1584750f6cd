"""What a robot's session holds, and what stored state must be like for a call to rely on it."""

import torch
from torch import Tensor

from tenuto.models.dreamzero.checkpoint import Config
from tenuto.models.dreamzero.networks import Networks
from tenuto.models.dreamzero.observation import RECENT_FRAMES
from tenuto.models.wan.vae import CHUNK_FRAMES
from tenuto.state import FixedState, LatentBuffer, PagedKV, State


class RobotState(State):
    frames: LatentBuffer  # The newest stitched frames.
    progress: FixedState  # The prompt's token ids, and the frame that the next call predicts.
    text: FixedState
    negative_text: FixedState
    anchor: FixedState  # What is encoded from the window's first frame.
    observed: LatentBuffer  # The latents of each of the window's prefills.
    kv: PagedKV
    negative_kv: PagedKV
    last_call: FixedState  # Its request's digest and its actions, for `repeat`.
    predicted: LatentBuffer  # Each call's latents, for `video`.
    # Only with `streaming_vae`:
    vae_caches: FixedState
    vae_pending: LatentBuffer
    vae_latents: LatentBuffer


def can_replay(state: RobotState, config: Config) -> bool:
    """Whether `observed` covers the window. In a session from before it existed, it may not."""
    progress = state.progress.view()
    prefills = progress["start"] // config.block_frames if progress else 0
    return len(state.observed) == prefills


def check(state: RobotState, networks: Networks, streaming_vae: bool) -> None:
    config, dit = networks.config, networks.dit
    channels, block, *size = config.block_shape
    frames = state.frames.view()
    if len(frames) > RECENT_FRAMES:
        raise ValueError(f"it holds {len(frames)} frames")
    _require("frames", frames, *networks.frame_shape, dtype=torch.uint8)
    _require("predicted latents", state.predicted.view(), channels, None, *size)
    if last := state.last_call.view():
        _require("last actions", [torch.tensor(last["actions"])], config.horizon, None)
        if not isinstance(last["digest"], str):
            raise ValueError("its last call has no digest")
    match state.progress.view():
        case None:
            return  # The first call writes all the rest.
        case {"ids": list(), "start": int(start)} if block < start <= config.window_frames:
            rows = (start - block) * config.frame_tokens
        case _:
            raise ValueError("its progress is not a place in a window")
    observed, lengths = state.observed.view(), {rows}
    if can_replay(state, config):
        _require("observed latents", observed[:1], channels, 1, *size)
        _require("observed latents", observed[1:], channels, block, *size)
        lengths.add(0)
    if any(kv.sequence.start or len(kv) not in lengths for kv in (state.kv, state.negative_kv)):
        raise ValueError(f"its attention state does not hold the {rows} tokens of its window")
    texts = [state.text.view(), state.negative_text.view()]
    _require("texts", texts, config.text_tokens, dit.text_width)
    image, guide, anchor = state.anchor.view()
    _require("image features", [image], None, dit.image_width)
    _require("guide latents", [guide], CHUNK_FRAMES + channels, None, *size)
    _require("anchor latents", [anchor], channels, 1, *size)
    if streaming_vae:
        _require("pending frames", state.vae_pending.view(), *frames[0].shape, dtype=torch.uint8)
        _require("streamed latents", state.vae_latents.view() or [None], channels, 1, *size)
        _require("encoder caches", state.vae_caches.view(), 1, None, None, None, None)


def _require(
    what: str, tensors: list[Tensor | None], *shape: int | None, dtype: torch.dtype | None = None
) -> None:
    """None stands for any size but 0, and for any floating-point dtype."""
    for tensor in tensors:
        if not (
            isinstance(tensor, Tensor)
            and (tensor.dtype == dtype if dtype else tensor.is_floating_point())
            and tensor.numel()
            and tensor.ndim == len(shape)
            and all(want in (None, size) for want, size in zip(shape, tensor.shape, strict=True))
        ):
            raise ValueError(f"its {what} have the wrong shape or dtype")
