"""Adapters as hooks on a transformers model's layers."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from tenuto.models.peft import Adapter

Pair = tuple[Tensor, Tensor]

_NESTED = "language_model."
# transformers 4 had a module for each expert, whose projections were named in one of two ways.
_GATE, _UP, _DOWN = range(3)
_EXPERT_PARTS = {"gate_proj": _GATE, "up_proj": _UP, "down_proj": _DOWN}
_EXPERT_PARTS |= {"w1": _GATE, "w3": _UP, "w2": _DOWN}


class Update(NamedTuple):
    """One layer's share of an adapter, as a forward hook."""

    layer: nn.Module
    hook: Callable[..., Tensor]


def find_updates(model: Any, adapter: Adapter, scale: float) -> list[Update]:
    layers = {_plain(name): layer for name, layer in model.named_modules()}
    names = list(adapter.updates)
    # Trained on a multimodal class, it may also change towers that text never uses.
    names = [name for name in names if _NESTED in name] or names
    names += [name for name in adapter.updates.keys() - {*names} if name in layers]
    updates: list[Update] = []
    experts: dict[nn.Module, dict[tuple[int, int], Pair]] = defaultdict(dict)
    for name in names:
        a, b = (each.to(model.device) for each in adapter.updates[name])
        layer = layers.get(_plain(name))
        if layer is None and (found := _expert(layers, _plain(name))):
            stack, expert, part = found
            hidden, ffn = stack.down_proj.shape[1:]
            adapter.require_fit(name, (hidden, ffn) if part == _DOWN else (ffn, hidden))
            experts[stack][expert, part] = a, b * scale
        else:
            adapter.require_fit(name, _shape(layer))
            assert layer is not None
            updates.append(Update(layer, partial(_adapt_linear, (a, b * scale))))
    return updates + [Update(each, partial(_adapt_experts, experts[each])) for each in experts]


def _plain(name: str) -> str:
    """As a class for text alone names a module, whichever class and version named it so."""
    name = name.replace(".block_sparse_moe.", ".mlp.")
    return name.removeprefix(_NESTED).replace(f".{_NESTED}", ".", 1)


def _shape(layer: nn.Module | None) -> tuple[int, int] | None:
    if isinstance(layer, Conv1D):
        return layer.nf, layer.nx
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    return None


def _expert(layers: dict[str, Any], name: str) -> tuple[Any, int, int] | None:
    """The module that now holds all the experts, the expert's number, and the projection."""
    holder, number, part = ["", "", *name.rsplit(".", 2)][-3:]
    stack: Any = layers.get(holder)
    is_plain = hasattr(stack, "act_fn") and not hasattr(stack, "down_proj_bias")
    if not (is_plain and hasattr(stack, "gate_up_proj") and part in _EXPERT_PARTS):
        return None
    if not (number.isdecimal() and int(number) < len(stack.gate_up_proj)):
        return None
    return stack, int(number), _EXPERT_PARTS[part]


def _adapt_linear(pair: Pair | None, _: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if pair is None:
        return output
    return (output + linear(linear(inputs[0].float(), pair[0]), pair[1])).to(output.dtype)


def _adapt_experts(
    pairs: dict[tuple[int, int], Pair], stack: Any, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    """Computes the experts anew, since a change to a gate cannot be added to their output."""
    (x, chosen, weights), mixed = inputs, torch.zeros_like(output)

    def project(expert: int, part: int, rows: Tensor) -> Tensor:
        matrix = (*stack.gate_up_proj[expert].chunk(2), stack.down_proj[expert])[part]
        return _adapt_linear(pairs.get((expert, part)), None, (rows,), linear(rows, matrix))

    for expert in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == expert)
        gated = stack.act_fn(project(expert, _GATE, x[rows])) * project(expert, _UP, x[rows])
        mixed[rows] += (project(expert, _DOWN, gated) * weights[rows, ranks, None]).to(mixed.dtype)
    return mixed
