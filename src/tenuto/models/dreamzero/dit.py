"""The diffusion transformer, over a ragged batch of passes that share nothing but weights.

The tokens of all passes lie end to end, so each linear layer runs once; only attention goes pass
by pass. A pass's tokens are its video patches, then its action tokens, then one state token.
Modules have the checkpoint's names. Passes and flows are on the host, wherever the weights are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tenuto.models.dreamzero.checkpoint import Config, Weights
from tenuto.models.dreamzero.layers import Batch, Block, Cache, Head, Segment, mlp


class Registers(NamedTuple):
    actions: Tensor  # [horizon, action width], noisy
    times: Tensor  # [horizon]
    state: Tensor  # [state width]


@dataclass(frozen=True, eq=False)
class Pass:
    """One guidance branch of one robot: a prefill, or with `registers` a denoising step."""

    latents: Tensor  # [16, frames, H, W]
    guide: Tensor  # [20, frames, H, W]
    times: Tensor  # [frames]
    start: int  # The index of the first frame in its window.
    text: Tensor  # [512, text width]
    image: Tensor  # [257, image width]
    kv: Cache
    registers: Registers | None = None


class Flows(NamedTuple):
    video: Tensor  # As the pass's latents.
    actions: Tensor  # As its registers' actions; no rows without registers.


def _angles(positions: Tensor, channels: int) -> Tensor:
    pairs = torch.arange(0, channels, 2, dtype=torch.float64)
    return positions.double()[..., None] * 10000 ** (-pairs / channels)


def _once_each(
    embed: Callable[[Tensor], Tensor], tensors: Sequence[Tensor], like: Tensor
) -> tuple[list[Tensor], list[int]]:
    """Embed the distinct tensors, and say which each one was: branches and robots share them."""
    distinct: list[Tensor] = []
    places = []
    for tensor in tensors:
        matches = (place for place, other in enumerate(distinct) if torch.equal(tensor, other))
        places.append(next(matches, len(distinct)))
        if places[-1] == len(distinct):
            distinct.append(tensor)
    return [embed(tensor.to(like)) for tensor in distinct], places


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
        self.blocks = nn.ModuleList(Block(width, hidden, config) for _ in range(layers))
        self.head = Head(width, weights.shape("model.head.head.weight")[0], config.eps)
        self.action_decoder = mlp(width, register_hidden, self.action_width, nn.ReLU())

    @classmethod
    def load(cls, weights: Weights, config: Config) -> "DiT":
        with torch.device("meta"):
            dit = cls(weights, config)
        tensors = weights.read("model.", _NAMES)
        # The registers' layers are stored transposed, one for each robot; all use the first.
        for layer in [name.removesuffix(".W") for name in tensors if name.endswith(".W")]:
            tensors[f"{layer}.weight"] = tensors.pop(f"{layer}.W")[0].T.contiguous()
            tensors[f"{layer}.bias"] = tensors.pop(f"{layer}.b")[0]
        return weights.fill(dit, tensors)

    def forward(self, passes: Sequence[Pass]) -> list[Flows]:
        like = self.head.modulation
        texts, text_of = _once_each(self.text_embedding, [one.text for one in passes], like)
        images, image_of = _once_each(self.img_emb, [one.image for one in passes], like)
        segments, row = [], 0
        for one, text, image in zip(passes, text_of, image_of, strict=True):
            registers = self.config.horizon + 1 if one.registers else 0
            video = slice(row, row + len(one.times) * self.config.frame_tokens)
            actions = slice(video.stop, video.stop + max(registers - 1, 0))
            tokens = slice(row, row := video.stop + registers)
            visible = self.config.window_frames * self.config.frame_tokens + registers
            segments.append(Segment(video, actions, tokens, visible, one.kv, text, image))

        distinct, time_rows = torch.cat([self._times(one) for one in passes]).unique(
            return_inverse=True
        )
        angles = _angles(distinct, self.time_width)
        times = self.time_embedding(torch.cat([angles.cos(), angles.sin()], 1).to(like))
        projected = self.time_projection(times).unflatten(1, (6, -1))
        rotations = torch.cat([self._rotations(one) for one in passes]).to(like.device)
        batch = Batch(segments, time_rows.to(like.device), rotations[:, None], texts, images)

        h = self._embed(passes, segments)
        for layer, block in enumerate(self.blocks):
            h = block(h, projected, layer, batch)
        patches = self.head(h, times[batch.time_rows]).cpu()
        action_rows = [h[one.actions] for one in segments]
        flows = self.action_decoder(torch.cat(action_rows)).cpu().split(list(map(len, action_rows)))
        return [
            Flows(_unpatch(patches[segment.video], one.latents.shape), flow)
            for one, segment, flow in zip(passes, segments, flows, strict=True)
        ]

    def _embed(self, passes: Sequence[Pass], segments: Sequence[Segment]) -> Tensor:
        like = self.head.modulation
        frames = [torch.cat([one.latents.to(like), one.guide.to(like)]) for one in passes]
        patches = self.patch_embedding(torch.cat(frames, 1)).flatten(1).T
        videos = patches.split([one.video.stop - one.video.start for one in segments])
        if not (registers := [one.registers for one in passes if one.registers]):
            return torch.cat(videos)

        actions, times, states = (torch.stack(field) for field in zip(*registers, strict=True))
        # Upstream takes this sinusoid in float32, with the sines first, unlike the other.
        rates = _angles(torch.tensor(1), self.width).float()
        angles = times.float()[..., None] * rates
        sinusoid = torch.cat([angles.sin(), angles.cos()], -1).to(like)
        actions = self.action_encoder(
            torch.cat([self.action_embedding(actions.to(like)), sinusoid], -1)
        )
        tails = iter(torch.cat([actions, self.state_encoder(states.to(like))[:, None]], 1))
        rows = []
        for one, video in zip(passes, videos, strict=True):
            rows += [video, next(tails)] if one.registers else [video]
        return torch.cat(rows)

    def _times(self, one: Pass) -> Tensor:
        video = one.times.repeat_interleave(self.config.frame_tokens)
        if not one.registers:
            return video
        return torch.cat([video, one.registers.times, one.registers.times[:1]])

    def _rotations(self, one: Pass) -> Tensor:
        """[tokens, head_dim / 2] complex numbers of modulus 1."""
        _, frames, height, width = one.latents.shape
        grid = torch.meshgrid(
            one.start + torch.arange(frames),
            torch.arange(height // 2),
            torch.arange(width // 2),
            indexing="ij",
        )
        side = 2 * (self.head_dim // 6)
        bands = zip(grid, (self.head_dim - 2 * side, side, side), strict=True)
        angles = torch.cat([_angles(axis.flatten(), channels) for axis, channels in bands], 1)
        if one.registers:
            block, horizon = (one.start - 1) // self.config.block_frames, self.config.horizon
            positions = torch.tensor([*range(block * horizon, (block + 1) * horizon), block])
            angles = torch.cat([angles, _angles(positions, self.head_dim)])
        return torch.complex(angles.cos().float(), angles.sin().float())


def _unpatch(patches: Tensor, shape: torch.Size) -> Tensor:
    channels, frames, height, width = shape
    grid = patches.view(frames, height // 2, width // 2, 2, 2, channels)
    return grid.permute(5, 0, 1, 3, 2, 4).reshape(shape)
