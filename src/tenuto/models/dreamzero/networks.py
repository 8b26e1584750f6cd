"""Everything read from a checkpoint, and the functions of it that turns call.

None of it changes, or belongs to a session. Between calls, only a session's attention pages are on
a GPU. A call uploads the rest without waiting, and waits once, to download what it has made.
"""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tenuto.identity import digest, tensor_bytes
from tenuto.memory.devices import CPU, upload
from tenuto.models.dreamzero.checkpoint import LATENT_CHANNELS, Weights, read_config
from tenuto.models.dreamzero.dit import DiT, Flows, Pass
from tenuto.models.dreamzero.encoders import ImageEncoder, TextEncoder
from tenuto.models.dreamzero.layers import Conditions
from tenuto.models.dreamzero.observation import RECENT_FRAMES, to_pixels
from tenuto.models.dreamzero.prompts import Prompts, PromptSource
from tenuto.models.dreamzero.vae import load_vae
from tenuto.models.wan.vae import CHUNK_FRAMES, to_frames

Chunk = tuple[Tensor, list[Tensor]]
"""Frames or their latent, with the VAE encoder's caches."""
IMAGE_TOKENS = 257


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
        self.vae = load_vae(weights)
        self.device = device
        self.dtype, self._weights_digest = dtype, weights.digest()

    def identity(self, kv_dtype: torch.dtype, **options: object) -> dict[str, str]:
        """What a session's state depends on, by content, with the `options` that shape it."""
        prompts = [self.prompts.template, self.prompts.negative]
        return {
            "weights": self._weights_digest.hex(),
            "config": digest([asdict(self.config), prompts, options]).hex(),
            "tokenizer": self.prompts.tokenizer_digest.hex(),
            "dtype": digest([str(self.dtype), str(kv_dtype)]).hex(),
        }

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """Of a stitched frame: two views each way."""
        height, width = self.config.view_size
        return 2 * height, 2 * width, 3

    def buffer_bytes(self, streaming_vae: bool) -> int:
        """At most what one call adds to a session besides attention rows."""
        config, itemsize = self.config, self.dtype.itemsize
        height, width, _ = self.frame_shape
        frames = torch.zeros(RECENT_FRAMES + 1, height, width, 3, dtype=torch.uint8)
        # Two texts, CLIP's features, and all latents, these as float32.
        conditioning = 2 * config.text_tokens * self.dit.text_width
        conditioning += IMAGE_TOKENS * self.dit.image_width
        latent_frames = 2 * (config.guide_frames // CHUNK_FRAMES + 1) + 3 * config.block_frames
        total = frames.nbytes + conditioning * itemsize
        total += latent_frames * LATENT_CHANNELS * (height // 8) * (width // 8) * 4
        if streaming_vae:
            ((_, caches),) = self.chunks([(frames[:1], [])])
            total += 2 * sum(cache.nbytes for cache in caches)  # They grow to hold two frames.
        return total

    def condition_bytes(self) -> int:
        """What cross-attention's keys and values take for as long as a call runs."""
        tokens = 2 * self.config.text_tokens + IMAGE_TOKENS
        return 2 * len(self.dit.blocks) * tokens * self.dit.width * self.dtype.itemsize

    def upload(self, tensor: Tensor) -> Tensor:
        if self.device == CPU or not tensor.is_cpu:
            return tensor
        return upload(tensor_bytes(tensor), self.device).view(tensor.dtype).view(tensor.shape)

    def download(self, *tensors: Tensor) -> list[Tensor]:
        copies = [tensor.to(CPU, non_blocking=True) for tensor in tensors]
        if self.device != CPU:
            torch.cuda.current_stream(self.device).synchronize()
        return copies

    @torch.inference_mode()
    def texts(self, prompts: list[list[int]]) -> list[Tensor]:
        return self.download(*map(self.text_encoder, prompts))

    @torch.inference_mode()
    def anchors(self, frames: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [self._anchor(to_pixels(self.upload(frame)[None])) for frame in frames]

    def _anchor(self, still: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From a window's first frame: its CLIP features, the window's guide, and its latent.

        The guide is a mask of that one known frame, then the latents of a clip grey after it.
        """
        clip = F.pad(still, (0, 0, 0, 0, 0, self.config.guide_frames - 1))
        (latents,) = self.vae.encode(clip[None])
        mask = torch.zeros_like(latents[:CHUNK_FRAMES])
        mask[:, 0].fill_(1)
        return self.image_encoder(still[:, 0]), torch.cat([mask, latents]), latents[:, :1]

    @torch.inference_mode()
    def clips(self, clips: list[Tensor]) -> list[Tensor]:
        return [self.vae.encode(to_pixels(self.upload(frames))[None])[0] for frames in clips]

    @torch.inference_mode()
    def chunks(self, chunks: list[Chunk]) -> list[Chunk]:
        encoded = []
        for frames, caches in chunks:
            pixels, caches = to_pixels(self.upload(frames)), list(map(self.upload, caches))
            latents, caches = self.vae.encode_next(pixels[None], caches)
            latent, *caches = self.download(latents[0], *caches)
            encoded.append((latent, caches))
        return encoded

    @torch.inference_mode()
    def conditions(self, robots: list[tuple[Tensor, Tensor]]) -> list[list[Conditions]]:
        return [self.dit.condition(self.upload(texts), image) for texts, image in robots]

    @torch.inference_mode()
    def flows(self, passes: list[Pass]) -> list[Flows]:
        return [self.dit(one) for one in passes]

    @torch.inference_mode()
    def pictures(self, clips: list[Tensor]) -> list[NDArray[np.uint8]]:
        return [to_frames(self.vae.decode(latents[None])[0]) for latents in clips]
