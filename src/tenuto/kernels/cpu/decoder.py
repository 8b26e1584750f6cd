"""The fused decoder's Python side: it packs the weights, and lays each batch out as arrays."""

import threading
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.kernels.architecture import Architecture, ReadWeight, Role
from tenuto.kernels.batch import Logits, Segment
from tenuto.kernels.cpu import attention
from tenuto.kernels.cpu.attention import Cache, Queries
from tenuto.kernels.cpu.compiler import BUILD
from tenuto.kernels.cpu.forward import Batch, Model, Results, Workspace, forward
from tenuto.kernels.cpu.layers import Floats, Integers
from tenuto.kernels.cpu.packing import FORMATS, MATRIX, Packer, padded, reserve
from tenuto.kernels.cpu.vectors import LANES
from tenuto.memory.layout import PAGE_TOKENS, Arena


class FusedDecoder:
    """A token's logits have the same bits whatever the batch, the slicing or the thread count."""

    def __init__(
        self, shape: Architecture, read: ReadWeight, kv_dtype: torch.dtype, *, int8: bool = False
    ) -> None:
        if shape.sliding or shape.biased or shape.head_norms or shape.rope.yarn:
            raise InvalidInput("this decoder runs only plain Llama models")
        self.cache_groups = shape.cache_groups(kv_dtype)
        self.max_context = shape.max_context
        self.vocab_size = shape.vocab_size
        self.arithmetic = f"cpu/{BUILD}/{torch.__version__}/{'int8' if int8 else 'float'}"
        self._shape = shape
        self._packer = Packer(int8=int8)
        self._model = _pack(shape, read, self._packer)
        self._group = shape.heads // shape.kv_heads
        self._block_tokens = max(1, attention.BLOCK_ROWS // self._group)
        self._lock = threading.Lock()
        self._room = (1, 1, 1)
        self._work = self._new_workspace(*self._room)
        # Compile now, so that no request has to wait for it.
        self.step([Arena(self.cache_groups[0], 1)], [Segment([0], 0, [[0]], wants_logits=False)])

    def step(self, arenas: Sequence[Arena], segments: Sequence[Segment]) -> list[Logits | None]:
        (arena,) = arenas
        if (arena.group,) != self.cache_groups:
            raise InvalidInput(f"this decoder needs {self.cache_groups[0]}, not {arena.group}")
        answers: list[Logits | None] = [None] * len(segments)
        if not segments:
            return answers
        # Sorting by table puts sequences that share a prefix side by side.
        order = sorted(range(len(segments)), key=lambda i: list(segments[i].tables[0]))
        batch, tables = self._lay_out([segments[i] for i in order], arena.keys.shape[0])
        cache, results = self._cache(arena.flat.data_ptr(), tables), self._new_results(batch)
        threads = torch.get_num_threads()
        longest = max(segment.start + len(segment.tokens) for segment in segments)
        with self._lock:
            work = self._workspace(len(batch.tokens), threads, longest)
            forward.run(threads, self._model, cache, batch, work, results)
        wanting = (i for i in order if segments[i].wants_logits)
        logits = results.logits[:, : self.vocab_size]
        rows = map(Logits, logits, results.best.tolist(), results.log_totals.tolist())
        for i, row in zip(wanting, rows, strict=True):
            answers[i] = row
        return answers

    def _lay_out(self, segments: Sequence[Segment], pages: int) -> tuple[Batch, Integers]:
        """Also refuses whatever is out of bounds, which the kernels do not check."""
        tokens: list[int] = []
        tables: list[int] = []
        wanted: list[int] = []
        # Where each run of segments that share most of their pages begins.
        runs, wanted_runs = [], []
        previous: Sequence[int] = ()
        for ids, start, (table,), wants_logits, *extras in segments:
            if any(extra is not None for extra in extras):
                raise InvalidInput("this decoder takes no embeddings, windows or adapters")
            end = start + len(ids)
            if end > self.max_context:
                raise ContextOverflow(f"{end} tokens exceed the context of {self.max_context}")
            if not 0 <= start < end <= len(table) * PAGE_TOKENS:
                raise InvalidInput(f"{len(table)} pages cannot hold tokens {start} to {end}")
            middle = start // PAGE_TOKENS // 2
            if middle >= len(previous) or previous[middle] != table[middle]:
                runs.append(len(tokens) // 3)
                wanted_runs.append(len(wanted))
            for position, token in enumerate(ids, start):
                tokens += token, position, len(tables)
            if wants_logits:
                wanted.append(len(tokens) // 3 - 1)
            tables += table
            previous = table
        for name, given, limit in (
            ("token", tokens[::3], self.vocab_size),
            ("page", tables, pages),
        ):
            if min(given) < 0 or max(given) >= limit:
                raise InvalidInput(f"{name} ids must be from 0 to {limit - 1}")
        described = np.array(tokens, np.int64).reshape(-1, 3)
        everyone = self._queries(range(len(described)), runs)
        batch = Batch(described, everyone, self._queries(wanted, wanted_runs))
        return batch, np.array(tables, np.int64)

    def _queries(self, rows: Sequence[int], runs: list[int]) -> Queries:
        spans = pairwise([*runs, len(rows)])
        cuts = [cut for first, end in spans for cut in range(first, end, self._block_tokens)]
        return Queries(np.array(rows, np.int64), np.array([*cuts, len(rows)], np.int64))

    def _cache(self, address: int, tables: Integers) -> Cache:
        (group,) = self.cache_groups
        sizes = group.page_bytes, group.layers, group.heads, group.head_dim
        return Cache(address, FORMATS[group.dtype], *sizes, tables)

    def _new_results(self, batch: Batch) -> Results:
        count, width = len(batch.wanted.rows), _row_width(self.vocab_size)
        logits = np.empty((count, width), np.float32)
        return Results(logits, np.empty(count, np.int64), np.empty(count, np.float32))

    def _workspace(self, *needed: int) -> Workspace:
        """The kept workspace, grown if need be: fresh memory would fault in on every step."""
        if any(need > room for need, room in zip(needed, self._room, strict=True)):
            rows, threads, span = map(max, needed, self._room)
            room = (_power_of_two(rows), threads, _power_of_two(span))
            self._work, self._room = self._new_workspace(*room), room
        return self._work

    def _new_workspace(self, rows: int, threads: int, span: int) -> Workspace:
        shape, block = self._shape, self._block_tokens * self._group
        attended = shape.heads * shape.head_dim
        return Workspace(
            x=_zeros(rows, shape.hidden),
            wanted_x=_zeros(rows, shape.hidden),
            normed=_zeros(rows, shape.hidden),
            qkv=_zeros(rows, attended + 2 * shape.kv_heads * shape.head_dim),
            mixed=_zeros(rows, attended),
            gated=_zeros(rows, 2 * padded(shape.ffn)),
            turns=_zeros(rows, shape.head_dim),
            spare=_zeros(rows, max(shape.hidden, shape.ffn, attended)),
            vectors=_zeros(threads * block, shape.head_dim).reshape(threads, block, -1),
            scores=_zeros(threads * block, span).reshape(threads, block, -1),
        )


def _pack(shape: Architecture, read: ReadWeight, packer: Packer) -> Model:
    # The largest matrices go first, while there is little else in memory beside their sources.
    embedding = packer.pack(read("embedding", 0))
    head = embedding if shape.tied else packer.pack(read("head", 0))
    matrices = [
        [
            packer.pack(read("query", i), read("key", i), read("value", i)),
            packer.pack(read("output", i)),
            packer.pack(read("gate", i), read("up", i), alternate=True),
            packer.pack(read("down", i)),
        ]
        for i in range(shape.layers)
    ]
    roles: tuple[Role, ...] = ("attention_norm", "mlp_norm")
    norms = [*((role, i) for i in range(shape.layers) for role in roles), ("final_norm", 0)]
    gains = np.zeros((len(norms), padded(shape.hidden)), np.float32)
    for gain, norm in zip(gains, norms, strict=True):
        gain[: shape.hidden] = read(*norm).float().numpy()
    return Model(
        matrices=np.array(matrices, MATRIX),
        ends=np.array([embedding, head], MATRIX),
        gains=gains,
        frequencies=shape.rope.frequencies(shape.head_dim).numpy(),
        hidden=shape.hidden,
        heads=shape.heads,
        vocab_size=shape.vocab_size,
        norm_eps=float(shape.norm_eps),
    )


def _row_width(columns: int) -> int:
    """The spare vector takes overruns, and keeps successive rows out of one set of the cache."""
    return padded(columns) + LANES


def _zeros(rows: int, columns: int) -> Floats:
    width = _row_width(columns)
    return reserve(4 * rows * width).view(np.float32).reshape(rows, width)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
