"""A decoder's work. Prefill, decode and recomputation are all a cache catching up with tokens."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import TenutoError
from tenuto.kernels.batch import Adapter, Segment
from tenuto.kernels.runner import Decoder, Output, Step
from tenuto.kernels.sampling import Mask
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import Lineage
from tenuto.models.text.cache.base import SequenceCache
from tenuto.ops.work import Scope, Work
from tenuto.store.keys import key_under

Embed = Callable[[list[int]], NDArray[np.float32] | None]
"""Gives a row for each negative id among some tokens, or None if there is none."""


class TokenSequence(NamedTuple):
    """Tokens, and a cache that holds some of them."""

    decoder: Decoder
    cache: SequenceCache
    tokens: array[int]
    reusable: int = 0
    """The cache is right for this many of them at most. It may hold fewer, and wrong ones after."""
    salt: object = ""
    """Only sequences with equal salts share prefixes, so it covers `adapter`. None shares none."""
    adapter: Adapter | None = None
    embed: Embed | None = None
    skipped: int = 0
    """How many tokens from behind a window are left out. Their rows can never be computed again,
    so all the rest must be reusable, and are shared with no one."""


class _Launch:
    """A step that is still running, which several sequences will collect."""

    def __init__(self, step: Step) -> None:
        self._step = step

    @cached_property
    def outputs(self) -> Sequence[Output | None]:
        return self._step.collect()


class _Uncollected(NamedTuple):
    launch: _Launch
    row: int


class Forward(Work):
    """Reads a sequence into its cache. `Generate` and `Score` add rows whose outputs they want.

    Where the runner overlaps, a step's outputs are collected once the next step has been launched.
    The scheduler sees none of that: this just stays pending for one step more.
    """

    # Python reads the attributes of an object that has over 30 slowly, unless they are slots.
    __slots__ = (
        "_batch_size", "_cache", "_end", "_error", "_first_wanted", "_holds_committed",
        "_inherited", "_lineage", "_mask", "_pinned", "_prompt_end", "_runner", "_scope",
        "_segment", "_sequence", "_started_over", "_uncollected", "batch", "computed", "pending",
        "tokens",
    )  # fmt: skip

    divisible = True
    pending: int

    def __init__(self, sequence: TokenSequence, wanted: int = 0) -> None:
        self.batch = id(sequence.decoder)
        self.tokens = sequence.tokens[:]
        self.computed = 0
        """How many tokens this has run, as against found in the session or the cache."""
        self._sequence, self._cache = sequence, sequence.cache
        self._runner = sequence.decoder.runner(self._cache.sequence.pool.arenas)
        self._end = self._prompt_end = sequence.skipped + len(self.tokens)
        """The position that the cache must reach, or 0 once the sequence has ended."""
        self._first_wanted = self._end - wanted
        """The first position whose output no step has given yet. The cache is never past it."""
        self._segment: Segment | None = None
        self._uncollected: _Uncollected | None = None
        self._mask: Mask | None = None
        self._error: Exception | None = None
        self._batch_size = 1
        """How many sequences its last step had."""

        self._scope: Scope | None = None
        self._lineage: Lineage | None = None
        self._holds_committed = True
        self._started_over = self._pinned = False
        reusable = min(sequence.skipped + sequence.reusable, self._first_wanted)
        self._cache.begin(reusable, min(self._first_wanted + 1, self._end))
        self._inherited = self._cache.sequence.seen
        self.pending = self._span()

    def close(self, position: int | None = None) -> None:
        """Leave the cache fit to commit, holding no more than `position` tokens."""
        cache = self._cache
        cache.abort()
        self._publish(closing=True)
        cache.settle()
        if position is not None:
            cache.rollback(position)
        cache.close()
        self._uncollected = None
        self._pinned = position is not None and cache.sequence.window is not None

    # What a subclass wants of its rows.

    def _ask(self, tokens: Sequence[int], start: int, embeddings: Any) -> Segment:
        cache = self._cache
        window, adapter = cache.sequence.window, self._sequence.adapter
        return Segment(tokens, start, cache.tables, 0, embeddings, window, adapter, cache.carry)

    def _accept(self, output: Output) -> None:
        raise NotImplementedError

    def _span(self) -> int:
        return self._cache.span(self._end) if self._end else 0

    def _is_due(self) -> bool:
        """Whether the turn should get its result, though there is more to compute."""
        return False

    # The scheduler's side.

    def look_up(self, scope: Scope) -> Any:
        if self._scope is None:
            self._enter(scope)
        cache, lineage = self._cache, self._lineage
        if lineage is None or cache.sequence.seen >= self._first_wanted or self._started_over:
            return None
        job = cache.match(scope, lineage, self._first_wanted)
        self.pending = self._span()
        return job

    def shared_key(self) -> Hashable | None:
        at = self._cache.sequence.seen
        if self._lineage is None or at >= self._first_wanted:
            return None
        page = at // PAGE_TOKENS
        return self._lineage.key_before(page), self._lineage.page_tokens(page, at + 1)

    def bytes_needed(self) -> int:
        return self._cache.bytes_needed(self._end)

    def peak_bytes(self) -> int:
        return self._cache.peak_bytes(self._end)

    def reserve(self, cost: int) -> Forward:
        cache, sequence = self._cache, self._sequence
        start = cache.sequence.seen
        if start >= self._end:
            self._segment = None  # Only an output is left to collect.
            return self
        cache.reserve(cost)
        first = start if cache.is_incremental else 0
        at, stop = first - sequence.skipped, start + cost - sequence.skipped
        is_one = at + 1 == stop == len(self.tokens)  # A slice would be a tenth of a decode's cost.
        tokens = [self.tokens[at]] if is_one else self.tokens[at:stop].tolist()
        embeddings = sequence.embed(tokens) if sequence.embed and tokens else None
        self._segment = self._ask(tokens, first, embeddings)
        return self

    def run(self, items: list[Forward]) -> Sequence[Any]:
        runner = self._runner
        segments = [work._segment for work in items if work._segment]
        step = runner.forward(segments) if segments else None
        if runner.overlaps:
            for work in items:
                work._collect()
        if step is None:
            return [None] * len(items)
        running = items if len(segments) == len(items) else [w for w in items if w._segment]
        masks = {i: running[i]._mask for i, segment in enumerate(segments) if segment.masked}
        for work in running:
            work._batch_size = len(running)
        step.sample(masks)  # type: ignore[arg-type]
        if not runner.overlaps:
            return step.collect()
        launch, rows = _Launch(step), iter(range(len(segments)))
        return [_Uncollected(launch, next(rows)) if work._segment else None for work in items]

    def finish(self, result: Any) -> None:
        if self._error:
            raise self._error
        cache, segment = self._cache, self._segment
        # What was collected meanwhile may have ended the sequence before this step's token.
        if segment and cache.sequence.seen < self._end:
            count, wanted = len(segment.tokens), segment.wanted
            end = segment.start + count
            self.computed += count
            cache.advance(end - cache.sequence.seen)
            is_decode = end > self._prompt_end and count <= wanted
            if not is_decode or end % PAGE_TOKENS == 0:
                self._publish(closing=False)
                cache.settle()
            if wanted:
                self._launched(end)
                if self._runner.overlaps:
                    self._uncollected = result
                else:
                    self._accept(result)
        self._segment = None
        self.pending = 0 if self._is_due() else self._span() or int(self._uncollected is not None)

    def abort(self) -> None:
        self._segment = None
        self._cache.abort()

    @property
    def holds_committed(self) -> bool:
        return self._holds_committed

    def preempt(self) -> bool:
        """First what this turn computed goes; asked again, so does what it inherited."""
        cache = self._cache
        if self._pinned or not cache.is_incremental:
            return False
        self._collect()  # Or the token after the rows that go would be unknown.
        if cache.sequence.seen > self._inherited:
            cache.rollback(self._inherited)
        elif self._holds_committed and not self._sequence.skipped:
            cache.release()
            self._inherited, self._holds_committed = 0, False
        else:
            return False
        if self.pending:
            self.pending = self._span() or 1
        return True

    def start_over(self) -> bool:
        """Copying a shared last page takes one page more than computing every row afresh."""
        if self._started_over:
            return False
        self._started_over = True
        self._cache.economise()
        while self.preempt():
            pass
        return True

    def _launched(self, end: int) -> None:
        """A step has taken the wanted rows before `end`."""
        self._first_wanted = end

    def _collect(self) -> None:
        if (uncollected := self._uncollected) is None:
            return
        output = uncollected.launch.outputs[uncollected.row]
        assert output
        self._uncollected = None
        try:
            self._accept(output)
        except Exception as error:  # It is this turn's alone, and the batch goes on.
            self._error, self._end = error, 0

    def _enter(self, scope: Scope) -> None:
        self._scope, cache, sequence = scope, self._cache, self._sequence
        window = cache.sequence.window
        attention_span = (window.first, window.total) if window else ()
        namespace = key_under(scope.namespace, (sequence.salt, *attention_span))
        # Rows from other kernels or another salt serve this session, but no other.
        is_ours = cache.sequence.seen == 0 or cache.origin == namespace.hex()
        shares = (
            is_ours and cache.is_incremental and sequence.salt is not None and not sequence.skipped
        )
        cache.origin = namespace.hex() if shares else None
        if shares and scope.prefixes:
            self._lineage = Lineage(namespace, self.tokens)
            cache.resume(self._lineage)

    def _publish(self, *, closing: bool) -> None:
        if self._lineage and self._scope and self._scope.prefixes:
            self._cache.publish(self._scope.prefixes, self._lineage, closing=closing)


def not_finite() -> TenutoError:
    return TenutoError(
        "the model's scores are not finite; check its weights, its adapter and kv_dtype, "
        "or rewind the session"
    )
