"""A pool's steps as CUDA graphs, and the memory that they work in: one launch for hundreds."""

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tenuto.kernels.cuda.launch import compiling, padded
from tenuto.kernels.cuda.network import Cache, Network
from tenuto.kernels.cuda.plan import HEAD_ROWS, Plan, Sizes
from tenuto.kernels.cuda.sampler import MOST_TOP_LOGPROBS
from tenuto.kernels.cuda.sampling import choose

TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048)
PAGES, RANK = 2**15, 384
"""The capacities that have graphs. A step beyond them is too long for its launches to matter."""

_one_capture = threading.Lock()
"""PyTorch allows a process one at a time."""


def sizes_for(needs: Sizes) -> Sizes:
    tokens = next((tokens for tokens in TOKENS if tokens >= needs.tokens), None)
    tokens = tokens or -(-needs.tokens // HEAD_ROWS) * HEAD_ROWS
    return Sizes(tokens, max(padded(needs.pages), PAGES), needs.rank and max(needs.rank, RANK))


@contextmanager
def _capturing() -> Iterator[None]:
    """To collect a dropped engine frees its graphs and waits for copies, which ruins a capture."""
    with _one_capture:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


class Pass:
    """A step of some sizes: its plan on the device, and its results until the next step."""

    hidden: Tensor

    def __init__(
        self, network: Network, caches: Sequence[Cache], rows: Tensor, sizes: Sizes
    ) -> None:
        self._network, self._caches = network, caches
        self.logits, self._scratch = rows[:, : sizes.tokens]
        self.array = rows.new_zeros(Plan.length(sizes, len(caches)), dtype=torch.int32)
        self._plan = Plan.within(self.array, sizes, len(caches))
        self.picks = self.array.new_zeros(sizes.tokens, 2)
        self.tops = self.array.new_zeros(sizes.tokens, MOST_TOP_LOGPROBS, 2)
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self) -> None:
        """The layers, and `score(0)`."""
        if self._graph:
            self._graph.replay()
        else:
            self.hidden = self._network.run(self._plan, self._caches)
            self.score(0)

    def score(self, tile: int) -> None:
        """The logits of these `HEAD_ROWS` of the wanted rows, and the choices that need no mask."""
        hidden = self.hidden[tile * HEAD_ROWS :][:HEAD_ROWS]
        self._network.score(hidden, self.logits, self._plan.wanted_counts[tile])
        self.choose(tile)

    def choose(self, tile: int, masks: Tensor | None = None) -> None:
        plan, rows = self._plan, slice(tile * HEAD_ROWS, (tile + 1) * HEAD_ROWS)
        choices, count = plan.choices[rows], plan.wanted_counts[tile]
        choose(self.logits, self._scratch, choices, count, self.picks[rows], self.tops[rows], masks)

    def capture(self, memory: Any, stream: torch.cuda.Stream) -> None:
        graph = torch.cuda.CUDAGraph()
        with _capturing(), torch.cuda.stream(stream):
            # Other threads go on using the GPU meanwhile, which the default mode would forbid.
            graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                self.run()
            finally:
                graph.capture_end()
        self._graph = graph
        graph.replay()  # The first launch uploads it.


class Passes:
    """One for each size. They share their memory, so one runs at a time."""

    def __init__(self, network: Network, caches: Sequence[Cache], *, graphs: bool) -> None:
        self._network, self._caches = network, caches
        shape = (2, HEAD_ROWS, network.shape.vocab_size)
        self._rows = torch.empty(shape, dtype=torch.float32, device=network.device)
        # The largest comes first, so that the others fit in the memory that it leaves.
        sizes = [Sizes(tokens, PAGES, rank) for tokens in reversed(TOKENS) for rank in (RANK, 0)]
        self._kept = {each: Pass(network, caches, self._rows, each) for each in sizes}
        # Their plans are empty, so running them changes nothing.
        with compiling():
            for each in self._kept.values():
                each.run()
        for each in self._kept.values():
            each.run()  # This loads the kernels.
        if graphs:
            torch.cuda.empty_cache()
            # PyTorch lends streams out in turn. Few ask for this priority, so no one else is on it.
            stream = torch.cuda.Stream(network.device, priority=-1)
            memory = torch.cuda.graph_pool_handle()
            for each in self._kept.values():
                each.capture(memory, stream)

    def __getitem__(self, sizes: Sizes) -> Pass:
        return self._kept.get(sizes) or Pass(self._network, self._caches, self._rows, sizes)
