"""A transformers model's forward pass, for one sequence at a time."""

import inspect
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from tenuto.models.general.lora import Update

# What models call their cache, in arguments and outputs. Versions differ too.
_CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
UNLIMITED_CONTEXT = 2**20


Rows = list[tuple[Tensor, Tensor | None]]
"""For each of the last few tokens, its scores, and the head's input if the model has a head."""


class Network:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.config = module.config.get_text_config(decoder=True)
        self.max_context = _context(self.config)
        self.short_context = _short_context(self.config)
        """With LongRoPE, a longer sequence than this has all its keys rotated otherwise."""
        self._rotaries = [
            m for m in module.modules() if type(m).__name__.endswith("RotaryEmbedding")
        ]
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
        is_long: bool = False,
    ) -> tuple[Rows, Any]:
        """The same after the `start` tokens in `cache`, and the cache; None has it make one."""
        if self._cache_name is None:
            raise TypeError("its forward pass takes no cache")
        arguments = {self._cache_name: cache, "use_cache": True}
        if "position_ids" in self._arguments and start:
            positions = torch.arange(start, start + len(tokens), device=self.device)
            arguments["position_ids"] = positions[None]
        rows, output = self._call(tokens, adapter, wanted, is_long, **arguments)
        return rows, next((output[n] for n in _CACHE_NAMES if n in output), cache)

    def _call(
        self,
        tokens: Sequence[int],
        adapter: Sequence[Update] | None,
        wanted: int,
        is_long: bool = False,
        **arguments: Any,
    ) -> tuple[Rows, Any]:
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = wanted
        ids, states = torch.tensor([list(tokens)], device=self.device), list[Tensor]()
        with self._lock, torch.inference_mode(), ExitStack() as hooks:
            for update in adapter or ():
                hooks.enter_context(update.layer.register_forward_hook(update.hook))
            if is_long:
                lengthen = partial(_add_position, self.max_context - 1)
                for layer in self._rotaries:
                    hooks.enter_context(layer.register_forward_pre_hook(lengthen, with_kwargs=True))
                    hooks.enter_context(layer.register_forward_hook(_drop_position))
            if head := self.module.get_output_embeddings():
                hooks.enter_context(head.register_forward_pre_hook(lambda _, x: states.extend(x)))
            output = self.module(input_ids=ids, return_dict=True, **arguments)

        def last(rows: Tensor) -> Tensor:
            return rows[0, -wanted:].to("cpu", torch.float32, copy=True)

        return list(zip_longest(last(output.logits), last(states[0]) if states else ())), output


def _context(config: Any) -> int:
    sizes = [getattr(config, name, None) for name in _CONTEXT_NAMES]
    return next((size for size in sizes if isinstance(size, int) and size > 0), UNLIMITED_CONTEXT)


def _short_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None


def _add_position(
    position: int, layer: nn.Module, given: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A rotary layer takes its long frequencies if it is asked for any position this far out."""
    call = inspect.signature(layer.forward).bind(*given, **named)
    call.arguments["position_ids"] = pad(call.arguments["position_ids"], (0, 1), value=position)
    return call.args, call.kwargs


def _drop_position(_layer: nn.Module, _given: object, cos_sin: Any) -> tuple[Tensor, ...]:
    return tuple(each[..., :-1, :] for each in cos_sin)
