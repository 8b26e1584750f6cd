"""Everything read from a checkpoint, and the batched functions of it that turns call.

None of it changes, or belongs to a session. The functions take and give tensors on the host, so of
a session's state only the attention pages are ever on a GPU.
"""

from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tenuto.identity import digest
from tenuto.memory.devices import CPU
from tenuto.models.dreamzero.checkpoint import LATENT_CHANNELS, Weights, read_config
from tenuto.models.dreamzero.dit import DiT, Flows, Pass
from tenuto.models.dreamzero.encoders import ImageEncoder, TextEncoder
from tenuto.models.dreamzero.observation import RECENT_FRAMES, to_frames, to_pixels
from tenuto.models.dreamzero.prompts import Prompts, PromptSource
from tenuto.models.dreamzero.vae import CHUNK_FRAMES, VideoVAE

Chunk = tuple[Tensor, list[Tensor]]
"""Frames or their latent, with the VAE encoder's caches."""


class Networks:
    def __init__(
        self,
        folder: Path,
        prompts: PromptSource | None,
        dtype: torch.dtype,
        device: torch.device = CPU,
    ) -> None:
        # The small files go first, so that a mistake in one does not wait for 43 GiB to load.
        self.config = read_config(folder)
        self.prompts = Prompts(folder, prompts, self.config.text_tokens)
        weights = Weights(folder, dtype, device)
        self.dit = DiT.load(weights, self.config)
        self.text_encoder = TextEncoder(weights, self.config.text_tokens)
        self.image_encoder = ImageEncoder(weights)
        self.vae = VideoVAE(weights)
        self.device = device
        self._dtype, self._weights_digest = dtype, weights.digest()

    def identity(self, kv_dtype: torch.dtype, **options: object) -> dict[str, str]:
        """What a session's state depends on, by content, with the `options` that shape it."""
        prompts = [self.prompts.template, self.prompts.negative]
        return {
            "weights": self._weights_digest.hex(),
            "config": digest([asdict(self.config), prompts, options]).hex(),
            "tokenizer": self.prompts.tokenizer_digest.hex(),
            "dtype": digest([str(self._dtype), str(kv_dtype)]).hex(),
        }

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """Of a stitched frame: two views each way."""
        height, width = self.config.view_size
        return 2 * height, 2 * width, 3

    def buffer_bytes(self, streaming_vae: bool) -> int:
        """At most what one call adds to a session besides attention rows."""
        config, itemsize = self.config, self._dtype.itemsize
        height, width, _ = self.frame_shape
        frames = torch.zeros(RECENT_FRAMES + 1, height, width, 3, dtype=torch.uint8)
        # Two texts, CLIP's features, and the guide, anchor and prediction, these as float32.
        conditioning = 2 * config.text_tokens * self.dit.text_width + 257 * self.dit.image_width
        latent_frames = 2 * (config.guide_frames // CHUNK_FRAMES + 1) + 2 * config.block_frames
        total = frames.nbytes + conditioning * itemsize
        total += latent_frames * LATENT_CHANNELS * (height // 8) * (width // 8) * 4
        if streaming_vae:
            ((_, caches),) = self.chunks([(frames[:1], [])])
            total += 2 * sum(cache.nbytes for cache in caches)  # They grow to hold two frames.
        return total

    @torch.inference_mode()
    def texts(self, prompts: list[list[int]]) -> list[Tensor]:
        return [self.text_encoder(ids).cpu() for ids in prompts]

    @torch.inference_mode()
    def anchors(self, frames: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each window's first frame: its CLIP features, the window's guide, and its latent.

        The guide is a mask of that one known frame, then the latents of a clip grey after it.
        """
        pixels = torch.stack([to_pixels(frame[None]) for frame in frames])
        latents = self.vae.encode(
            F.pad(pixels, (0, 0, 0, 0, 0, self.config.guide_frames - 1))
        ).cpu()
        mask = torch.zeros_like(latents[0, :CHUNK_FRAMES])
        mask[:, 0] = 1
        return [
            (self.image_encoder(still[:, 0]).cpu(), torch.cat([mask, clip]), clip[:, :1])
            for still, clip in zip(pixels, latents, strict=True)
        ]

    @torch.inference_mode()
    def clips(self, clips: list[Tensor]) -> list[Tensor]:
        return list(self.vae.encode(torch.stack([to_pixels(frames) for frames in clips])).cpu())

    @torch.inference_mode()
    def chunks(self, chunks: list[Chunk]) -> list[Chunk]:
        encoded = (self.vae.encode_next(to_pixels(x)[None], caches) for x, caches in chunks)
        return [(latents[0].cpu(), [c.cpu() for c in caches]) for latents, caches in encoded]

    @torch.inference_mode()
    def flows(self, robots: list[list[Pass]]) -> list[list[Flows]]:
        flows = iter(self.dit([one for passes in robots for one in passes]))
        return [list(islice(flows, len(passes))) for passes in robots]

    @torch.inference_mode()
    def pictures(self, clips: list[Tensor]) -> list[NDArray[np.uint8]]:
        return [to_frames(self.vae.decode(latents[None])[0].cpu()) for latents in clips]
