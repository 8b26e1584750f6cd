"""The fused decoder's Python side: it owns the packed weights and the memory of a step."""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Carry, Carrying, Logits, Lora, Segment, check_lora, check_segment
from tenuto.kernels.cpu.batching import Layout, neighbourhood
from tenuto.kernels.cpu.compiler import BUILD
from tenuto.kernels.cpu.forward import Batch, Results, forward
from tenuto.kernels.cpu.layers import Floats
from tenuto.kernels.cpu.packing import Packer
from tenuto.kernels.cpu.team import TeamFunction
from tenuto.kernels.cpu.weights import PackedLora, pack_lora, pack_model, pack_taps
from tenuto.kernels.cpu.workspace import Room, block_tokens, new_extended, new_workspace, row_width
from tenuto.kernels.roles import ReadStored, ReadWeight
from tenuto.kernels.runner import HostDecoder
from tenuto.memory.layout import Arena

_PLAIN, _EXTENDED = TeamFunction(forward), TeamFunction(forward, "extended_forward")


class FusedDecoder(HostDecoder):
    """A token's logits have the same bits whatever the batch, the slicing or the thread count."""

    device = "cpu"

    def __init__(
        self,
        shape: Architecture,
        read: ReadWeight,
        kv_dtype: torch.dtype,
        *,
        stored: ReadStored,
        weights: str = "auto",
    ) -> None:
        self.cache_groups = shape.cache_groups(kv_dtype)
        self.max_context = shape.max_context
        self.vocab_size = shape.vocab_size
        self.arithmetic = f"cpu/{BUILD}/{torch.__version__}/{weights}"
        self.carrying = Carrying.of(shape)
        self._shape = shape
        self._packer = Packer()
        self._model = pack_model(shape, read, stored, self._packer, weights)
        self._taps = pack_taps(shape, read)
        self._forward = _EXTENDED if shape.extensions else _PLAIN
        self._block_tokens = block_tokens(shape)
        self._lock = threading.Lock()
        self._room = Room(0, 0, 0, 0)
        # Compile now, so that no request has to wait for it.
        arenas = [Arena(group, 1) for group in self.cache_groups]
        carry = Carry(None, torch.empty(shape.delta_net.slot_shape)) if shape.delta_net else None
        self.step(arenas, [Segment([0], 0, [[0]] * len(arenas), wanted=0, carry=carry)])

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
            self._make_room(len(batch.tokens), threads, layout.span, layout.rank)
            self._forward.run(threads, self._model, batch, self._work, self._more, results)
            hidden: list[Floats | None] = [None] * len(results.best)
            if any(segment.keeps_rows for segment in segments):
                hidden = list(self._work.normed[: len(hidden), : self._shape.hidden].copy())
        logits = results.logits[:, : self.vocab_size]
        rows = list(map(Logits, logits, results.best.tolist(), results.log_totals.tolist(), hidden))
        owners = [i for i in order for _ in range(segments[i].wanted)]
        return [rows[row] for row in sorted(range(len(rows)), key=owners.__getitem__)]

    def _new_results(self, batch: Batch) -> Results:
        count, width = len(batch.wanted.rows), row_width(self.vocab_size)
        logits = np.empty((count, width), np.float32)
        return Results(logits, np.empty(count, np.int64), np.empty(count, np.float32))

    def _make_room(self, *needed: int) -> None:
        if any(need > room for need, room in zip(needed, self._room, strict=True)):
            rows, threads, span, rank = map(max, needed, self._room)
            shape, room = self._shape, Room(_power_of_two(rows), threads, _power_of_two(span), rank)
            self._work = new_workspace(shape, room)
            self._more = new_extended(shape, room, self._taps) if shape.extensions else None
            self._room = room


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
