"""A transformers model's forward pass, for one sequence at a time."""

import inspect
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from tenuto.models.peft import Adapter

# What models call their cache, in arguments and outputs. Versions differ too.
_CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
UNLIMITED_CONTEXT = 2**20


Rows = list[tuple[Tensor, Tensor | None]]
"""For each of the last few tokens, its scores, and the head's input if the model has a head."""


class Update(NamedTuple):
    """One layer's share of an adapter."""

    layer: nn.Module
    a: Tensor
    b: Tensor
    scale: float


class Network:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.config = module.config.get_text_config(decoder=True)
        self.max_context = _context(self.config)
        self.arithmetic = (
            f"transformers/{transformers.__version__}/{torch.__version__}/{self.device.type}"
        )
        self._arguments = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        # Adapters are hooks on shared layers, and some layers keep things between calls.
        self._lock = threading.Lock()
        self.vocab_size = len(self.recompute([0, 0])[0][0])

    def recompute(
        self, tokens: Sequence[int], adapter: Sequence[Update] | None = None, wanted: int = 1
    ) -> Rows:
        """The rows of the last `wanted` tokens, with no cache."""
        return self._call(tokens, adapter, wanted, use_cache=False)[0]

    def forward(
        self,
        tokens: Sequence[int],
        start: int,
        cache: Any,
        adapter: Sequence[Update] | None = None,
        wanted: int = 1,
    ) -> tuple[Rows, Any]:
        """The same after the `start` tokens in `cache`, and the cache; None has it make one."""
        if self._cache_name is None:
            raise TypeError("its forward pass takes no cache")
        arguments = {self._cache_name: cache, "use_cache": True}
        if "position_ids" in self._arguments and start:
            positions = torch.arange(start, start + len(tokens), device=self.device)
            arguments["position_ids"] = positions[None]
        rows, output = self._call(tokens, adapter, wanted, **arguments)
        return rows, next((output[n] for n in _CACHE_NAMES if n in output), cache)

    def adapter(self, adapter: Adapter, scale: float) -> list[Update]:
        layers = dict(self.module.named_modules())
        for name in adapter.updates:
            adapter.require_fit(name, _shape(layers.get(name)))
        return [
            Update(layers[name], a.to(self.device), b.to(self.device), scale)
            for name, (a, b) in adapter.updates.items()
        ]

    def _call(
        self, tokens: Sequence[int], adapter: Sequence[Update] | None, wanted: int, **arguments: Any
    ) -> tuple[Rows, Any]:
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = wanted
        ids, states = torch.tensor([list(tokens)], device=self.device), list[Tensor]()
        with self._lock, torch.inference_mode(), ExitStack() as hooks:
            for update in adapter or ():
                hooks.enter_context(update.layer.register_forward_hook(partial(_adapt, update)))
            if head := self.module.get_output_embeddings():
                hooks.enter_context(head.register_forward_pre_hook(lambda _, x: states.extend(x)))
            output = self.module(input_ids=ids, return_dict=True, **arguments)

        def last(rows: Tensor) -> Tensor:
            return rows[0, -wanted:].to("cpu", torch.float32, copy=True)

        return list(zip_longest(last(output.logits), last(states[0]) if states else ())), output


def _adapt(update: Update, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    change = linear(linear(inputs[0].float(), update.a), update.b)
    return (output + change * update.scale).to(output.dtype)


def _shape(layer: nn.Module | None) -> tuple[int, int] | None:
    if isinstance(layer, Conv1D):
        return layer.nf, layer.nx
    return (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else None


def _context(config: Any) -> int:
    sizes = [getattr(config, name, None) for name in _CONTEXT_NAMES]
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        # Past this, LongRoPE turns every earlier key differently, so no cache would be right.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            sizes.insert(0, each.get("original_max_position_embeddings"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), UNLIMITED_CONTEXT)
