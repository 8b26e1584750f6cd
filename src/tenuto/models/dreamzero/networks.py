"""Everything that is read from a checkpoint. None of it changes, or belongs to a session."""

from dataclasses import asdict
from pathlib import Path

import torch

from tenuto.identity import digest
from tenuto.models.dreamzero.checkpoint import Weights, read_config
from tenuto.models.dreamzero.dit import DiT
from tenuto.models.dreamzero.encoders import ImageEncoder, TextEncoder
from tenuto.models.dreamzero.prompts import Prompts, PromptSource
from tenuto.models.dreamzero.vae import VideoVAE


class Networks:
    def __init__(
        self, folder: Path, prompts: PromptSource | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        # The small files go first, so that a mistake in one does not wait for 43 GiB to load.
        self.config = read_config(folder)
        self.prompts = Prompts(folder, prompts, self.config.text_tokens)
        weights = Weights(folder, dtype, device)
        self.dit = DiT.load(weights, self.config)
        self.text_encoder = TextEncoder(weights, self.config.text_tokens)
        self.image_encoder = ImageEncoder(weights)
        self.vae = VideoVAE(weights)
        self.dtype, self.device = dtype, device
        self._weights_digest = weights.digest()

    def identity(self, **options: object) -> dict[str, str]:
        """What a session's state depends on, by content, with the `options` that shape it."""
        prompts = [self.prompts.template, self.prompts.negative]
        return {
            "weights": self._weights_digest.hex(),
            "config": digest([asdict(self.config), prompts, options]).hex(),
            "tokenizer": self.prompts.tokenizer_digest.hex(),
            "dtype": digest(str(self.dtype)).hex(),
        }
