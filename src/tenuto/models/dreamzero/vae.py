"""Wan's video autoencoder, from its tensors in a DreamZero checkpoint."""

import re

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan

from tenuto.models.dreamzero.checkpoint import Renames, Weights
from tenuto.models.wan.vae import VideoVAE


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


def load_vae(weights: Weights) -> VideoVAE:
    with torch.device("meta"):
        model = AutoencoderKLWan(base_dim=weights.shape("vae.model.encoder.conv1.weight")[0])
    return VideoVAE(weights.fill(model, weights.read("vae.model.", _NAMES)))
