"""An adapter's updates by role and layer, from the names that PEFT gave their modules."""

from collections import defaultdict

import torch
from torch import Tensor

from tenuto.kernels.batch import Lora
from tenuto.kernels.roles import EXPERTS, Role
from tenuto.models.fused.checkpoint import Checkpoint
from tenuto.models.peft import Adapter

Pair = tuple[Tensor, Tensor]


def place_updates(checkpoint: Checkpoint, adapter: Adapter) -> Lora:
    places, shape = checkpoint.projections(), checkpoint.architecture.shape
    lora: dict[tuple[Role, int], Pair] = {}
    experts: dict[tuple[Role, int], dict[int, Pair]] = defaultdict(dict)
    # Targets such as "q_proj" match a vision tower's layers too.
    modules = [module for module in adapter.updates if not checkpoint.never_runs(module)]
    for module in modules or adapter.updates:
        place = places.get(module)
        adapter.require_fit(module, place and shape(*place[:2])[-2:])
        role, layer, expert = places[module]
        if role in EXPERTS:
            experts[role, layer][expert] = adapter.updates[module]
        else:
            lora[role, layer] = adapter.updates[module]
    lora |= {place: _stack(pairs, *shape(*place)) for place, pairs in experts.items()}
    return checkpoint.fit(lora)


def _stack(pairs: dict[int, Pair], count: int, outputs: int, inputs: int) -> Pair:
    """Zeros fill up lower ranks, and stand for the experts that stay as they are."""
    rank = max(len(a) for a, _ in pairs.values())
    all_a, all_b = torch.zeros(count, rank, inputs), torch.zeros(count, outputs, rank)
    for expert, (a, b) in pairs.items():
        all_a[expert, : len(a)], all_b[expert, :, : len(a)] = a, b
    return all_a, all_b
