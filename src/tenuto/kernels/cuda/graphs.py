"""Decode steps as CUDA graphs: one launch for what would take hundreds."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto.kernels.cuda.network import Network, Scores
from tenuto.kernels.cuda.plan import Plan, Sizes
from tenuto.memory.devices import pinned

BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
"""A step is padded to one of these. Each is captured when it is first needed."""
MAX_PLAN = 2**22
"""The most integers in a plan. A step with more is too long for its launches to matter."""


class DecodeGraphs:
    """The graphs over one pool. They share their memory, so one runs at a time."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network = network
        self._array = torch.empty(MAX_PLAN, dtype=torch.int32, device=device)
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Scores]] = {}

    def run(self, slabs: Sequence[Tensor], array: NDArray[np.int32], sizes: Sizes) -> Scores:
        """Queue a step. The next one overwrites its scores."""
        self._array[: len(array)].copy_(pinned(array), non_blocking=True)
        key = sizes, *(slab.data_ptr() for slab in slabs)
        if key not in self._captured:
            self._captured[key] = self._capture(slabs, Plan.within(self._array, sizes, len(slabs)))
        graph, scores = self._captured[key]
        graph.replay()
        return scores

    def _capture(self, slabs: Sequence[Tensor], step: Plan) -> tuple[torch.cuda.CUDAGraph, Scores]:
        network, graph = self._network, torch.cuda.CUDAGraph()
        # Kernels cannot be loaded during a capture, and repeating a step changes nothing.
        network.run(network.embed(step), slabs, step)
        # Other threads go on copying pages meanwhile, which the default mode would forbid.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            return graph, network.run(network.embed(step), slabs, step)
