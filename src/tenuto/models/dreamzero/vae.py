"""Wan's video autoencoder, as diffusers has it. Tensors are [1, channel, frame, row, column].

The module's own `encode` and `decode` keep their caches on the module, so they are not used.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import (
    AutoencoderKLWan,
    WanCausalConv3d,
    WanRMS_norm,
)
from torch import Tensor, nn

from tenuto.models.dreamzero.checkpoint import LATENT_CHANNELS, Renames, Weights

CHUNK_FRAMES = 4
"""Pixel frames to a latent frame, after a clip's first, which is encoded alone."""


def _up_block(match: re.Match[str]) -> str:
    block, layer = divmod(int(match[1]), 4)
    return f"up_blocks.{block}." + ("upsamplers.0" if layer == 3 else f"resnets.{layer}")


_NAMES: Renames = [
    (r"^conv1", "quant_conv"),
    (r"^conv2", "post_quant_conv"),
    (r"coder\.conv1", "coder.conv_in"),
    (r"head\.0", "norm_out"),
    (r"head\.2", "conv_out"),
    (r"middle\.0", "mid_block.resnets.0"),
    (r"middle\.1", "mid_block.attentions.0"),
    (r"middle\.2", "mid_block.resnets.1"),
    (r"downsamples", "down_blocks"),
    (r"upsamples\.(\d+)", _up_block),
    (r"residual\.0", "norm1"),
    (r"residual\.2", "conv1"),
    (r"residual\.3", "norm2"),
    (r"residual\.6", "conv2"),
    (r"shortcut", "conv_shortcut"),
]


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
    def __init__(self, weights: Weights) -> None:
        with torch.device("meta"):
            model = AutoencoderKLWan(base_dim=weights.shape("vae.model.encoder.conv1.weight")[0])
        self.model: Any = weights.fill(model, weights.read("vae.model.", _NAMES))
        self._mean, self._std = (
            torch.tensor(values, dtype=weights.dtype, device=weights.device)[:, None, None, None]
            for values in (self.model.config.latents_mean, self.model.config.latents_std)
        )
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
        mean = self.model.quant_conv(features)[:, :LATENT_CHANNELS]
        return (mean - self._mean) / self._std, [slot for slot in slots if slot is not None]

    def encode(self, pixels: Tensor) -> Tensor:
        """A whole clip of 1 + 4k frames in [-1, 1] to its 1 + k latent frames."""
        latents, caches = [], list[Tensor]()
        for chunk in pixels.tensor_split(list(range(1, pixels.shape[2], CHUNK_FRAMES)), dim=2):
            latent, caches = self.encode_next(chunk, caches)
            latents.append(latent)
        return torch.cat(latents, 2)

    def decode(self, latents: Tensor) -> Tensor:
        frames = self.model.post_quant_conv(latents.to(self._mean) * self._std + self._mean)
        slots = [None] * self._slots
        chunks = [
            self.model.decoder(frame, feat_cache=slots, feat_idx=[0], first_chunk=index == 0)
            for index, frame in enumerate(frames.split(1, dim=2))
        ]
        return torch.cat(chunks, 2).clamp(-1, 1)
