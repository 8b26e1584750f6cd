"""The fused decoder's Python side: it owns the packed weights and the memory of a step."""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture, ReadWeight
from tenuto.kernels.batch import Logits, Lora, Segment, check_lora, check_segment
from tenuto.kernels.cpu import attention
from tenuto.kernels.cpu.batching import Layout, neighbourhood
from tenuto.kernels.cpu.compiler import BUILD
from tenuto.kernels.cpu.forward import Batch, Results, Workspace, forward
from tenuto.kernels.cpu.layers import Floats
from tenuto.kernels.cpu.packing import Packer, padded, reserve
from tenuto.kernels.cpu.vectors import LANES
from tenuto.kernels.cpu.weights import PackedLora, pack_lora, pack_model
from tenuto.kernels.runner import HostDecoder
from tenuto.memory.layout import Arena


class FusedDecoder(HostDecoder):
    """A token's logits have the same bits whatever the batch, the slicing or the thread count."""

    device = "cpu"

    def __init__(
        self, shape: Architecture, read: ReadWeight, kv_dtype: torch.dtype, *, int8: bool = False
    ) -> None:
        self.cache_groups = shape.cache_groups(kv_dtype)
        self.max_context = shape.max_context
        self.vocab_size = shape.vocab_size
        self.arithmetic = f"cpu/{BUILD}/{torch.__version__}/{'int8' if int8 else 'float'}"
        self._shape = shape
        self._packers = Packer(int8=int8), Packer(int8=False)
        self._model = pack_model(shape, read, *self._packers)
        self._group = shape.heads // shape.kv_heads
        self._block_tokens = max(1, attention.BLOCK_ROWS // self._group)
        self._lock = threading.Lock()
        self._room = (1, 1, 1, 1)
        self._work = self._new_workspace(*self._room)
        # Compile now, so that no request has to wait for it.
        arenas = [Arena(group, 1) for group in self.cache_groups]
        self.step(arenas, [Segment([0], 0, [[0]] * len(arenas), wanted=0)])

    def adapter(self, lora: Lora, scale: float) -> PackedLora:
        check_lora(lora, self._shape)
        return pack_lora(self._shape, lora, scale)

    def step(self, arenas: Sequence[Arena], segments: Sequence[Segment]) -> list[Logits]:
        if (groups := tuple(arena.group for arena in arenas)) != self.cache_groups:
            raise InvalidInput(f"this decoder needs {self.cache_groups}, not {groups}")
        if not segments:
            return []
        for segment in segments:
            check_segment(segment, self._shape, groups)
        order = sorted(range(len(segments)), key=lambda i: neighbourhood(segments[i]))
        layout = Layout(self._shape, arenas, [segments[i] for i in order], self._block_tokens)
        batch, threads = layout.batch, torch.get_num_threads()
        results = self._new_results(batch)
        with self._lock:
            work = self._workspace(len(batch.tokens), threads, layout.span, layout.rank)
            forward.run(threads, self._model, batch, work, results)
            hidden: list[Floats | None] = [None] * len(results.best)
            if any(segment.keeps_rows for segment in segments):
                hidden = list(work.normed[: len(hidden), : self._shape.hidden].copy())
        logits = results.logits[:, : self.vocab_size]
        rows = list(map(Logits, logits, results.best.tolist(), results.log_totals.tolist(), hidden))
        owners = [i for i in order for _ in range(segments[i].wanted)]
        return [rows[row] for row in sorted(range(len(rows)), key=owners.__getitem__)]

    def _new_results(self, batch: Batch) -> Results:
        count, width = len(batch.wanted.rows), _row_width(self.vocab_size)
        logits = np.empty((count, width), np.float32)
        return Results(logits, np.empty(count, np.int64), np.empty(count, np.float32))

    def _workspace(self, *needed: int) -> Workspace:
        """The kept workspace, grown if need be: fresh memory would fault in on every step."""
        if any(need > room for need, room in zip(needed, self._room, strict=True)):
            rows, threads, span, rank = map(max, needed, self._room)
            room = (_power_of_two(rows), threads, _power_of_two(span), rank)
            self._work, self._room = self._new_workspace(*room), room
        return self._work

    def _new_workspace(self, rows: int, threads: int, span: int, rank: int) -> Workspace:
        shape, block = self._shape, self._block_tokens * self._group
        attended = shape.heads * shape.head_dim
        return Workspace(
            x=_zeros(rows, shape.hidden),
            wanted_x=_zeros(rows, shape.hidden),
            normed=_zeros(rows, shape.hidden),
            qkv=_zeros(rows, attended + 2 * shape.kv_heads * shape.head_dim),
            mixed=_zeros(rows, attended),
            gated=_zeros(rows, 2 * padded(shape.ffn)),
            quantised=_zeros(rows, max(shape.hidden, shape.ffn, attended)),
            reduced=_zeros(rows, rank),
            cos_sin=_zeros(len(self.cache_groups), 2, rows, shape.head_dim),
            vectors=_zeros(threads, block, shape.head_dim),
            scores=_zeros(threads, block, span),
        )


def _row_width(columns: int) -> int:
    """The spare vector takes overruns, and keeps successive rows out of one set of the cache."""
    return padded(columns) + LANES


def _zeros(*sizes: int) -> Floats:
    shape = (*sizes[:-1], _row_width(sizes[-1]))
    return reserve(4 * math.prod(shape)).view(np.float32).reshape(shape)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
