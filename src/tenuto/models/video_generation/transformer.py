"""diffusers' Wan transformer made causal: a chunk attends to itself and to a cache of earlier ones.

Keys are cached unrotated, and take their positions from their places in the window at each pass.
So no position is ever larger than the window, however long the video is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tenuto.state import PagedKV

KeysValues = tuple[Tensor, Tensor]


class Context(NamedTuple):
    """One layer's view of the past. Tensors are [token, head, head_dim]."""

    join: Callable[[Tensor, Tensor], KeysValues]
    """From the chunk's keys and values to the whole window's."""
    rotations: Tensor
    """For each token of the window, as complex numbers."""


class CausalTransformer:
    def __init__(self, model: Any) -> None:
        """Takes over a `WanTransformer3DModel`."""
        self.model = model
        for block in model.blocks:
            block.attn1.set_processor(_attend)

    def flow(self, noisy: Tensor, level: float, text: Tensor, kv: PagedKV, past: int) -> Tensor:
        """Noise less video, for a chunk [channel, frame, row, column] after `past` kept frames."""
        cached = kv.view()

        def join(layer: int, keys: Tensor, values: Tensor) -> KeysValues:
            old_keys, old_values = cached[layer]
            return torch.cat([old_keys, keys]), torch.cat([old_values, values])

        tokens, time = self._blocks(noisy, level, text, past, join)
        model, (channels, frames, rows, columns) = self.model, noisy.shape
        shift, scale = (model.scale_shift_table + time[:, None]).chunk(2, dim=1)
        tokens = (model.norm_out(tokens.float()) * (1 + scale) + shift).type_as(tokens)
        patches: Tensor = model.proj_out(tokens)
        patches = patches.view(frames, rows // 2, columns // 2, 2, 2, channels)
        return patches.permute(5, 0, 1, 3, 2, 4).reshape(noisy.shape).float()

    def write(self, clean: Tensor, text: Tensor, kv: PagedKV, past: int) -> None:
        """Fill the rows that were reserved for a finished chunk."""
        self._blocks(clean, 0.0, text, past, kv.update)

    def _blocks(
        self, chunk: Tensor, level: float, text: Tensor, past: int, join: Callable[..., KeysValues]
    ) -> tuple[Tensor, Tensor]:
        model, (_, frames, rows, columns) = self.model, chunk.shape
        cos, sin = model.rope(torch.empty(1, 1, past + frames, rows, columns, device="meta"))
        rotations = torch.complex(cos[0, ..., ::2].float(), sin[0, ..., ::2].float())
        like = model.patch_embedding.weight
        tokens = model.patch_embedding(chunk[None].to(like)).flatten(2).transpose(1, 2).contiguous()
        timestep = torch.full((1,), 1000 * level, device=like.device)
        time, modulation, text, _ = model.condition_embedder(timestep, text[None].to(like))
        for layer, block in enumerate(model.blocks):
            # A block hands its last argument on to `_attend`, untouched.
            context = Context(partial(join, layer), rotations)
            tokens = block(tokens, text, modulation.unflatten(1, (6, -1)), context)
        return tokens, time


def _attend(attention: Any, tokens: Tensor, _text: None, _mask: None, context: Context) -> Any:
    (rows,) = tokens
    queries, keys, values = (
        each.unflatten(1, (attention.heads, -1))
        for each in (
            attention.norm_q(attention.to_q(rows)),
            attention.norm_k(attention.to_k(rows)),
            attention.to_v(rows),
        )
    )
    keys, values = context.join(keys, values)
    queries = _rotate(queries, context.rotations[-len(rows) :])
    keys = _rotate(keys, context.rotations)
    queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    heads = F.scaled_dot_product_attention(queries, keys, values)
    return attention.to_out[0](heads.transpose(1, 2).flatten(2))


def _rotate(rows: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(rows.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).type_as(rows)
