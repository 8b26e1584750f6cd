"""The host's side of a step on a GPU: one copy up, one copy down, and one wait."""

import threading
from collections.abc import Sequence
from itertools import groupby
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
from torch import Tensor

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture, ReadWeight
from tenuto.kernels.batch import Logits, Lora, Segment, check_lora, check_segment
from tenuto.kernels.cuda.graphs import BATCH_SIZES, MAX_PLAN, DecodeGraphs
from tenuto.kernels.cuda.network import Adapted, Network, Scores, StackedLora
from tenuto.kernels.cuda.plan import Plan, lay_out
from tenuto.kernels.runner import HostDecoder
from tenuto.memory.devices import upload
from tenuto.memory.layout import BaseArena
from tenuto.memory.slab import DeviceArena, device_arenas

VERSION = 1
"""Of the arithmetic here. Stored prefixes are reused only where it agrees."""


class CudaDecoder(HostDecoder):
    """A token's last bits depend on the batch, since cuBLAS picks its kernels by size."""

    def __init__(
        self,
        shape: Architecture,
        read: ReadWeight,
        kv_dtype: torch.dtype,
        device: torch.device,
        *,
        graphs: bool = False,
    ) -> None:
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < 8:
            raise InvalidInput(
                f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, but the kernels need "
                '8.0 or later; use device="cpu"'
            )
        self.cache_groups = shape.cache_groups(kv_dtype)
        self.max_context = shape.max_context
        self.vocab_size = shape.vocab_size
        self.arithmetic = f"cuda/{VERSION}/{gpu.name}/{torch.__version__}/{triton.__version__}"
        self.device = str(device)
        self._shape, self._device = shape, device
        self._network = Network(shape, read, kv_dtype, device)
        self._lock = threading.Lock()
        self._graphs: WeakKeyDictionary[DeviceArena, DecodeGraphs] = WeakKeyDictionary()
        self._uses_graphs = False
        self._compile()
        self._uses_graphs = graphs

    def adapter(self, lora: Lora, scale: float) -> StackedLora:
        check_lora(lora, self._shape)
        return self._network.stack_lora(lora, scale)

    def step(self, arenas: Sequence[BaseArena], segments: Sequence[Segment]) -> list[Logits]:
        mine = [a for a in arenas if isinstance(a, DeviceArena) and a.slab.device == self._device]
        if tuple(arena.group for arena in mine) != self.cache_groups:
            raise InvalidInput(f"this decoder needs {self.cache_groups} on {self.device}")
        for segment in segments:
            check_segment(segment, self._shape, self.cache_groups)
        if not segments:
            return []
        # Sorting by adapter makes each one's rows a single slice.
        order = sorted(range(len(segments)), key=lambda i: id(segments[i].adapter))
        batch = [segments[i] for i in order]
        wanting = [i for i in order for _ in range(segments[i].wanted)]
        # A graph's tensors outlive the step, so they must not take on the caller's inference mode.
        with self._lock, torch.cuda.device(self._device), torch.inference_mode(False):
            scores = self._replay(mine, batch) or self._launch(mine, batch)
            on_host = [each[: len(wanting)].to("cpu", non_blocking=True) for each in scores]
            # Even with no logits to wait for, or rows would count as seen before they are written.
            torch.cuda.current_stream().synchronize()
        values, best, log_totals = on_host
        rows = list(map(Logits, values.numpy(), best.tolist(), log_totals.tolist()))
        return [rows[row] for row in sorted(range(len(rows)), key=wanting.__getitem__)]

    def _launch(self, arenas: list[DeviceArena], batch: list[Segment]) -> Scores:
        network = self._network
        decoding = all(len(segment.tokens) == 1 for segment in batch)
        array, sizes = lay_out(arenas, batch, 1 if decoding else network.attention.block_tokens)
        step = Plan.within(upload(array, self._device), sizes, len(arenas))
        x = network.embed(step)
        if given := [segment.embeddings for segment in batch if segment.embeddings is not None]:
            rows = np.flatnonzero([token < 0 for segment in batch for token in segment.tokens])
            embeddings = np.concatenate(given, dtype=np.float32)
            x[upload(rows, self._device)] = upload(embeddings, self._device)
        return network.run(x, _slabs(arenas), step, _adapted(batch))

    def _replay(self, arenas: list[DeviceArena], batch: list[Segment]) -> Scores | None:
        """The scores from a graph, if the step is one that graphs serve."""
        size = next((size for size in BATCH_SIZES if size >= len(batch)), None)
        if not (self._uses_graphs and size and all(map(_is_plain_decode, batch))):
            return None
        # Repeats of a segment write what it writes, so padding needs no page of its own.
        padding = [min(batch, key=lambda segment: segment.start)] * (size - len(batch))
        array, sizes = lay_out(arenas, batch + padding, 1)
        if len(array) > MAX_PLAN:
            return None
        if arenas[0] not in self._graphs:
            self._graphs[arenas[0]] = DecodeGraphs(self._network, self._device)
        return self._graphs[arenas[0]].run(_slabs(arenas), array, sizes)

    def _compile(self) -> None:
        """Run each variant of each kernel, so that no request waits for one or finds it broken."""
        groups = self.cache_groups
        arenas = device_arenas(groups, sum(group.page_bytes for group in groups), self._device)
        tables = [[arena.take()] for arena in arenas]
        for tokens in ([0], [0, 0]):
            for count in (1, self._network.attention.filling_blocks):
                unscored = [Segment(tokens, 0, tables, wanted=0)] * (count - 1)
                self.step(arenas, [Segment(tokens, 0, tables, wanted=1), *unscored])


def _slabs(arenas: list[DeviceArena]) -> list[Tensor]:
    return [arena.slab.data for arena in arenas]


def _is_plain_decode(segment: Segment) -> bool:
    plain = segment.adapter is None and segment.embeddings is None
    return plain and segment.wanted == len(segment.tokens) == 1


def _adapted(batch: list[Segment]) -> Adapted:
    adapted, row = [], 0
    for _, run in groupby(batch, key=lambda segment: id(segment.adapter)):
        segments = list(run)
        rows = slice(row, row := row + sum(len(segment.tokens) for segment in segments))
        if segments[0].adapter is not None:
            adapted.append((rows, cast(StackedLora, segments[0].adapter)))
    return adapted
