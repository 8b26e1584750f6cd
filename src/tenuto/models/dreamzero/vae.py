"""Wan's video autoencoder, as diffusers has it. Tensors are [clip, channel, frame, row, column].

The module's own `encode` and `decode` keep their caches on the module, so they are not used.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan, WanCausalConv3d
from torch import Tensor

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


class VideoVAE:
    def __init__(self, weights: Weights) -> None:
        with torch.device("meta"):
            model = AutoencoderKLWan(base_dim=weights.shape("vae.model.encoder.conv1.weight")[0])
        self.model: Any = weights.fill(model, weights.read("vae.model.", _NAMES))
        self._mean, self._std = (
            torch.tensor(values, dtype=weights.dtype, device=weights.device)[:, None, None, None]
            for values in (self.model.config.latents_mean, self.model.config.latents_std)
        )
        convolutions = [each for each in self.model.modules() if isinstance(each, WanCausalConv3d)]
        self._slots = len(convolutions)
        for convolution in convolutions:
            # The activations take this layout from the weights, and batches run faster in it.
            weight = convolution.weight
            weight.data = weight.contiguous(memory_format=torch.channels_last_3d)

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
        """Whole clips of 1 + 4k frames in [-1, 1] to their 1 + k latent frames."""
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
