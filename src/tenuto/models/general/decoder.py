"""A transformers model as a `Decoder`, which may carry recurrent state beside its pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tenuto.kernels.batch import Logits, Segment
from tenuto.memory.layout import BaseArena
from tenuto.models.general.attention import Paging
from tenuto.models.general.carry import capture, restore
from tenuto.models.general.network import Network


@dataclass
class Carrying:
    """How a model's cache is carried from one forward pass to the next."""

    like: Any
    """A cache that has been used."""
    nbytes: int = 0
    layout: str = ""
    """Differs if another version of transformers arranges the state in another way."""
    token_by_token: bool = False
    """Whether the forward pass heeds earlier state only when it is given a single token."""


class GeneralDecoder:
    """With no `paging` its cache is not understood, and only `recompute` works."""

    def __init__(
        self, network: Network, paging: Paging | None = None, carrying: Carrying | None = None
    ) -> None:
        self.network = network
        self.paging = paging
        self.carrying = carrying
        self.cache_groups = paging.groups if paging else ()
        self.max_context = network.max_context
        self.vocab_size = network.vocab_size
        self.arithmetic = network.arithmetic
        self.device = str(network.device)

    @property
    def summary(self) -> str:
        """How the cache is held, in words."""
        if not self.paging:
            return "Its cache is not understood, so every token recomputes the whole context."
        if not self.carrying:
            return "Its attention cache is paged."
        slowly = ", one token at a time" if self.carrying.token_by_token else ""
        return f"It continues from checkpoints{slowly}."

    def step(self, arenas: Sequence[BaseArena], segments: Sequence[Segment]) -> list[Logits]:
        """For a model that carries nothing."""
        return list(filter(None, (self.advance(arenas, each, None)[0] for each in segments)))

    def adapter(self, lora: Any, scale: float) -> Any:
        return self.network.adapter(lora, scale)

    def advance(
        self, arenas: Sequence[BaseArena], segment: Segment, carry: Any
    ) -> tuple[Logits | None, Any]:
        """Also gives the carry after the segment. The one given is used up."""
        scores, cache = self.run(arenas, segment, carry)
        logits = as_logits(scores) if segment.wanted else None
        return logits, capture(cache) if self.carrying else None

    def run(self, arenas: Sequence[BaseArena], segment: Segment, carry: Any) -> tuple[Tensor, Any]:
        assert self.paging
        network, carrying, cache = self.network, self.carrying, None
        if carrying and segment.start:
            cache = restore(carry, carrying.like, network.device)
        elif self.paging.places:
            cache = DynamicCache(config=network.module.config)
        if cache is not None and self.paging.places:
            self.paging.attach(cache.layers, arenas, segment)
        is_stepped = carrying and carrying.token_by_token and segment.start
        size = 1 if is_stepped else len(segment.tokens)
        adapter: Any = segment.adapter
        for done in range(0, len(segment.tokens), size):
            tokens = segment.tokens[done : done + size]
            scores, cache = network.forward(tokens, segment.start + done, cache, adapter)
        return scores, cache

    def recompute(self, items: list[tuple[list[int], Any]]) -> list[Logits]:
        return [as_logits(self.network.recompute(tokens, adapter)) for tokens, adapter in items]


def as_logits(scores: Tensor) -> Logits:
    return Logits(scores.numpy(), int(scores.argmax()), float(torch.logsumexp(scores, 0)))
