"""Wan's video autoencoder, as diffusers has it. Tensors are [1, channel, frame, row, column].

The module's own `encode` and `decode` keep their caches on the module, so they are not used.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, WanRMS_norm
from numpy.typing import NDArray
from torch import Tensor, nn

CHUNK_FRAMES = 4
"""Pixel frames to a latent frame, after a clip's first, which is encoded alone."""

DecoderCache = list[Tensor | str | None]
"""Each convolution's last inputs. diffusers marks with a word those that a first frame skips."""


class CausalConv(nn.Module):
    """In place of diffusers', which copies its input once more to pad it.

    The frames that each output sees go side by side as the channels of a 2D convolution.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        weight = stock.weight.transpose(1, 2).flatten(1, 2)
        self.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), False)
        self.bias, self._span, self._stride = stock.bias, stock.kernel_size[0], stock.stride[0]
        self._padding, self._past_frames = stock.kernel_size[1] // 2, stock._padding[4]

    def forward(self, x: Tensor, past: Tensor | None = None) -> Tensor:
        frames = _channels_last(x) if past is None else _channels_last(past, x)
        if missing := self._past_frames + x.shape[2] - len(frames):
            frames = F.pad(frames, (0, 0, 0, 0, 0, 0, missing, 0))
        if self._span > 1:
            frames = frames.unfold(0, self._span, self._stride).transpose(3, 4).flatten(3)
        out = F.conv2d(frames.permute(0, 3, 1, 2), self.weight, self.bias, padding=self._padding)
        return out.transpose(0, 1)[None]


def _channels_last(*clips: Tensor) -> Tensor:
    """End to end, as [frame, row, column, channel]."""
    frames = [clip[0].permute(1, 2, 3, 0) for clip in clips]
    return torch.cat(frames) if len(frames) > 1 else frames[0].contiguous()


class ChannelNorm(nn.Module):
    """In place of diffusers', which takes seven passes over its input."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(stock.gamma.flatten(), False)

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.movedim(1, -1), self.weight.shape, self.weight, eps=1e-24)
        return normed.movedim(-1, 1)


class VideoVAE:
    def __init__(self, model: Any) -> None:
        """Takes over an `AutoencoderKLWan`."""
        self.model = model
        self._mean, self._std = (
            torch.tensor(values, dtype=model.dtype, device=model.device)[:, None, None, None]
            for values in (model.config.latents_mean, model.config.latents_std)
        )
        self.decoder_reach = _reach(model.decoder)
        """Decoding this many of the latest latent frames, from nothing, gives the same cache."""
        self._slots = 0
        for name, stock in list(self.model.named_modules()):
            if isinstance(stock, WanCausalConv3d):
                self.model.set_submodule(name, CausalConv(stock))
                self._slots += 1
            elif isinstance(stock, WanRMS_norm):
                self.model.set_submodule(name, ChannelNorm(stock))

    def encode_next(self, pixels: Tensor, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One latent frame, from a clip's first frame and no caches, or its next four and theirs.

        Returns the convolutions' new caches too, and leaves the given ones as they were.
        """
        slots: list[Tensor | None] = [cache.to(self._mean) for cache in caches]
        slots += [None] * self._slots
        features = self.model.encoder(pixels.to(self._mean), feat_cache=slots, feat_idx=[0])
        mean = self.model.quant_conv(features)[:, : len(self._mean)]
        return (mean - self._mean) / self._std, [slot for slot in slots if slot is not None]

    def encode(self, pixels: Tensor) -> Tensor:
        """A whole clip of 1 + 4k frames in [-1, 1] to its 1 + k latent frames."""
        latents, caches = [], list[Tensor]()
        for chunk in pixels.tensor_split(list(range(1, pixels.shape[2], CHUNK_FRAMES)), dim=2):
            latent, caches = self.encode_next(chunk, caches)
            latents.append(latent)
        return torch.cat(latents, 2)

    def decode_next(self, latents: Tensor, cache: DecoderCache) -> tuple[Tensor, DecoderCache]:
        """Pixels in [-1, 1], and the new cache. The given one, empty at first, stays as it was."""
        frames = self.model.post_quant_conv(latents.to(self._mean) * self._std + self._mean)
        slots = [slot.to(self._mean) if isinstance(slot, Tensor) else slot for slot in cache]
        slots = slots or [None] * self._slots
        chunks = [
            self.model.decoder(frame, feat_cache=slots, feat_idx=[0], first_chunk=slots[0] is None)
            for frame in frames.split(1, dim=2)
        ]
        return torch.cat(chunks, 2).clamp(-1, 1), slots

    def decode(self, latents: Tensor) -> Tensor:
        return self.decode_next(latents, [])[0]


def _reach(decoder: nn.Module) -> int:
    frames, rate = 1.0, 1  # The first is decoded as a still, and only fills the cache.
    for name, module in decoder.named_modules():
        if isinstance(module, WanCausalConv3d):
            frames += (module.kernel_size[0] - 1) / rate
            if name.endswith("time_conv"):
                rate *= 2
    return math.ceil(frames)


def to_frames(pixels: Tensor) -> NDArray[np.uint8]:
    """[channel, frame, row, column] in [-1, 1] to RGB [frame, row, column, channel]."""
    return ((pixels.float() + 1) * 127.5).round().byte().permute(1, 2, 3, 0).cpu().numpy()
