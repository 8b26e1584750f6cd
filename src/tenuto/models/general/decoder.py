"""A transformers model as a `Decoder`, which may carry recurrent state beside its pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from transformers import DynamicCache

from tenuto.kernels.batch import Carrying, Logits, Segment
from tenuto.kernels.runner import HostDecoder
from tenuto.memory.layout import BaseArena
from tenuto.models.general.attention import Paging
from tenuto.models.general.carry import capture, restore
from tenuto.models.general.lora import find_updates
from tenuto.models.general.network import Network, Rows
from tenuto.models.text.cache.long_rope import LONG


@dataclass
class CarriedCache(Carrying):
    like: Any = None
    """A cache that has been used, which gives the classes."""


class GeneralDecoder(HostDecoder):
    """With no `paging` its cache is not understood, and every segment must start at 0."""

    def __init__(
        self, network: Network, paging: Paging | None = None, carrying: CarriedCache | None = None
    ) -> None:
        self.network = network
        self.paging = paging
        self.carrying = carrying
        self.cache_groups = paging.groups if paging else ()
        self.max_context, self.short_context = network.max_context, network.short_context
        if carrying and self.short_context:
            self.max_context = min(self.max_context, self.short_context)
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
        return f"It continues from snapshots{slowly}."

    def step(self, arenas: Sequence[BaseArena], segments: Sequence[Segment]) -> list[Logits]:
        return [logits for segment in segments for logits in self._advance(arenas, segment)]

    def adapter(self, lora: Any, scale: float) -> Any:
        return find_updates(self.network.module, lora, scale)

    def _advance(self, arenas: Sequence[BaseArena], segment: Segment) -> list[Logits]:
        carry, adapter = self.carrying and segment.carry, cast(Any, segment.adapter)
        if not self.paging:
            rows = self.network.recompute(segment.tokens, adapter, max(segment.wanted, 1))
        else:
            before = carry.before.view() if carry and carry.before else None
            rows, cache = self.run(arenas, segment, before)
            if carry:
                carry.after = capture(cache)
        return [Logits.of(*row) for row in rows[len(rows) - segment.wanted :]]

    def run(self, arenas: Sequence[BaseArena], segment: Segment, carry: Any) -> tuple[Rows, Any]:
        """At least the wanted rows and the last, and the cache. The carry is used up."""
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
        adapter, wanted, rows = cast(Any, segment.adapter), min(max(segment.wanted, 1), size), []
        for done in range(0, len(segment.tokens), size):
            tokens = segment.tokens[done : done + size]
            start, is_long = segment.start + done, segment.carry is LONG
            new, cache = network.forward(tokens, start, cache, adapter, wanted, is_long)
            rows += new
        return rows, cache
