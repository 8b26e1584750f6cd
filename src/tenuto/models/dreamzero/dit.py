"""The diffusion transformer. A pass takes one robot, with its guidance branches as the batch.

Robots share no pass, so that no robot's bits depend on another. Two branches of the real model are
3,570 tokens, which fill a GPU. A pass's tokens are its video patches, then its action tokens, then
one state token. Every tensor here is on the weights' device.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tenuto.models.dreamzero.checkpoint import Config, Weights
from tenuto.models.dreamzero.layers import Block, Cache, Conditions, Head, Residual, mlp, norms_for


class Registers(NamedTuple):
    actions: Tensor  # [horizon, action width], noisy
    state: Tensor  # [state width]


class Pass(NamedTuple):
    """A prefill, or with `registers` a denoising step."""

    latents: Tensor  # [16, frames, H, W]
    guide: Tensor  # [20, frames, H, W]
    start: int  # The index of the first frame in its window.
    conditions: list[Conditions]
    cache: Cache
    time: int = 0
    registers: Registers | None = None


class Flows(NamedTuple):
    video: Tensor  # For each branch, as the pass's latents.
    actions: Tensor  # For each branch, as its registers' actions; no rows without registers.


_NAMES = [
    (r"^img_emb\.proj", "img_emb"),
    (r"^action_encoder\.W1", "action_embedding"),
    (r"^(\w+coder)\.(layer1|W2)", r"\1.0"),
    (r"^(\w+coder)\.(layer2|W3)", r"\1.2"),
]


class DiT(nn.Module):
    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__()
        width, channels, *_ = weights.shape("model.patch_embedding.weight")
        hidden = weights.shape("model.blocks.0.ffn.0.weight")[0]
        self.text_width = weights.shape("model.text_embedding.0.weight")[1]
        self.image_width = weights.shape("model.img_emb.proj.0.weight")[0]
        _, self.state_width, register_hidden = weights.shape("model.state_encoder.layer1.W")
        self.action_width = weights.shape("model.action_encoder.W1.W")[1]
        self.time_width = weights.shape("model.time_embedding.0.weight")[1]
        self.config, self.width, self.head_dim = config, width, width // config.heads
        self._dtype, self._device = weights.dtype, weights.device

        self.patch_embedding = nn.Conv3d(channels, width, (1, 2, 2), stride=(1, 2, 2))
        self.action_embedding = nn.Linear(self.action_width, width)
        self.action_encoder = mlp(2 * width, width, width, nn.SiLU())
        self.state_encoder = mlp(self.state_width, register_hidden, width, nn.ReLU())
        self.time_embedding = mlp(self.time_width, width, width, nn.SiLU())
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.text_embedding = mlp(self.text_width, width, width, nn.GELU("tanh"))
        self.img_emb = nn.Sequential(
            nn.LayerNorm(self.image_width),
            *mlp(self.image_width, self.image_width, width, nn.GELU()),
            nn.LayerNorm(width),
        )
        layers = weights.count("model.blocks.")
        kernels = norms_for(weights.device, weights.dtype, width, config)
        self.blocks = nn.ModuleList(Block(width, hidden, config, kernels) for _ in range(layers))
        self.head = Head(width, weights.shape("model.head.head.weight")[0], config.eps)
        self.action_decoder = mlp(width, register_hidden, self.action_width, nn.ReLU())

    @classmethod
    def load(cls, weights: Weights, config: Config) -> "DiT":
        with torch.device("meta"):
            dit = cls(weights, config)
        tensors = weights.read("model.", _NAMES)
        # The registers' layers are stored transposed, one for each robot; all use the first.
        for linear in [name.removesuffix(".W") for name in tensors if name.endswith(".W")]:
            tensors[f"{linear}.weight"] = tensors.pop(f"{linear}.W")[0].T.contiguous()
            tensors[f"{linear}.bias"] = tensors.pop(f"{linear}.b")[0]
        for layer in range(len(dit.blocks)):
            prefix = f"blocks.{layer}.self_attn."
            for kind in ("weight", "bias"):
                parts = weights.take(tensors, [f"{prefix}{part}.{kind}" for part in "qkv"])
                tensors[f"{prefix}qkv.{kind}"] = torch.cat(parts)
            parts = weights.take(tensors, [f"{prefix}norm_{part}.weight" for part in "qk"])
            tensors[f"{prefix}norm_qk"] = torch.stack(parts)
        return weights.fill(dit, tensors)

    def condition(self, texts: Tensor, image: Tensor) -> list[Conditions]:
        """For each layer, from [branch, 512, text width] and [257, image width]."""
        texts, image = self.text_embedding(texts), self.img_emb(image[None])
        blocks = (block for block in self.blocks if isinstance(block, Block))
        return [block.cross_attn.conditions(texts, image) for block in blocks]

    def forward(self, one: Pass) -> Flows:
        angles = one.time * self._rates(self.time_width)
        time = self.time_embedding(torch.cat([angles.cos(), angles.sin()]).to(self._dtype))
        modulation = self.time_projection(time).view(6, -1)
        cos_sin = self._cos_sin(one)

        branches = len(one.conditions[0].text[0])
        h = self._embed(one).repeat(branches, 1, 1)
        residual = Residual(h, torch.zeros_like(h), torch.zeros_like(time))
        for layer, block in enumerate(self.blocks):
            residual = block(residual, modulation, layer, cos_sin, one.cache, one.conditions[layer])
        h = residual.total.addcmul_(residual.gate, residual.update)

        patches = one.latents.shape[1] * self.config.frame_tokens
        return Flows(
            _unpatch(self.head(h[:, :patches], time), one.latents.shape),
            self.action_decoder(h[:, patches : patches + self.config.horizon]),
        )

    def _embed(self, one: Pass) -> Tensor:
        frames = torch.cat([one.latents.to(self._dtype), one.guide])
        patches: Tensor = self.patch_embedding(frames).flatten(1).T
        if not one.registers:
            return patches
        actions = self.action_embedding(one.registers.actions.to(self._dtype))
        # Upstream takes this sinusoid in float32, with the sines first, unlike the other.
        angles = one.time * self._rates(self.width).float()
        sinusoid = torch.cat([angles.sin(), angles.cos()]).to(self._dtype).expand_as(actions)
        actions = self.action_encoder(torch.cat([actions, sinusoid], 1))
        state = self.state_encoder(one.registers.state.to(self._dtype))
        return torch.cat([patches, actions, state[None]])

    def _cos_sin(self, one: Pass) -> Tensor:
        """[token, head_dim / 2, 2]: by frame, row and column, and a register by its number."""
        _, frames, height, width = one.latents.shape
        grid = torch.meshgrid(
            self._range(one.start, frames),
            self._range(0, height // 2),
            self._range(0, width // 2),
            indexing="ij",
        )
        side = 2 * (self.head_dim // 6)
        bands = zip(grid, (self.head_dim - 2 * side, side, side), strict=True)
        angles = torch.cat([axis.reshape(-1, 1) * self._rates(size) for axis, size in bands], 1)
        if one.registers:
            block, horizon = (one.start - 1) // self.config.block_frames, self.config.horizon
            positions = torch.cat([self._range(block * horizon, horizon), self._range(block, 1)])
            angles = torch.cat([angles, positions[:, None] * self._rates(self.head_dim)])
        return torch.stack([angles.cos(), angles.sin()], 2).float()

    def _rates(self, channels: int) -> Tensor:
        """How fast each pair of a sinusoid's channels turns."""
        return 10000 ** (-2 * self._range(0, channels // 2) / channels)

    def _range(self, first: int, count: int) -> Tensor:
        return torch.arange(first, first + count, dtype=torch.float64, device=self._device)


def _unpatch(patches: Tensor, shape: torch.Size) -> Tensor:
    channels, frames, height, width = shape
    grid = patches.view(-1, frames, height // 2, width // 2, 2, 2, channels)
    return grid.permute(0, 6, 1, 2, 4, 3, 5).reshape(-1, *shape)
