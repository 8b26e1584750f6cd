"""A decoder's work: prefill, decode and recomputation are all KV catching up with tokens."""

from collections.abc import Sequence

from tenuto.identity import digest
from tenuto.kernels.batch import Decoder, Logits, Segment
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import Lineage
from tenuto.memory.sequence import SequenceDescriptor, pages_for
from tenuto.ops.work import Chore, Scope, Work
from tenuto.state import PagedKV


class Forward(Work):
    """Yield this to get the `Logits` after `tokens`; append a token and yield it again.

    The first `reusable` rows of `kv` must be those of `tokens`; later rows are dropped. Only
    turns with an equal `salt` share prefixes.
    """

    divisible = True

    def __init__(
        self, decoder: Decoder, kv: PagedKV, tokens: list[int], reusable: int, salt: str = ""
    ) -> None:
        self.batch = id(decoder)
        self._decoder = decoder
        self.tokens = tokens
        self.computed = 0
        """How many tokens this has run, as against found in the session or the cache."""
        self._kv = kv
        self._salt = salt
        self._scope: Scope | None = None
        self._lineage: Lineage | None = None
        self._published = 0
        self._recalled = False
        self._holds_committed = True
        self._started_over = False
        # The last token always runs, since its logits are wanted.
        self._cut(min(reusable, kv.sequence.seen, len(tokens) - 1))
        self._inherited = kv.sequence.seen

    @property
    def pending(self) -> int:
        return len(self.tokens) - self._kv.sequence.seen

    @property
    def holds_committed(self) -> bool:
        return self._holds_committed

    def look_up(self, scope: Scope) -> Chore | None:
        if self._scope is None:
            self._enter(scope)
        if not (scope.prefixes and self._lineage) or self.pending == 1 or self._started_over:
            return None
        sequence = self._kv.sequence
        first = sequence.seen // PAGE_TOKENS
        found = scope.prefixes.match(self._lineage, first, len(self.tokens) - 1)
        if found and (first + len(found) - 1) * PAGE_TOKENS + found[-1][0].stop > sequence.seen:
            sequence.adopt(found)
        if self._recalled:
            return None
        self._recalled = True
        return scope.recall(self._lineage, sequence.seen // PAGE_TOKENS)

    def follows(self, other: Work) -> bool:
        if self.pending == 1 or not (isinstance(other, Forward) and self._lineage):
            return False
        at, theirs = self._kv.sequence.seen, other._kv.sequence
        return (
            other._lineage is not None
            and theirs.seen <= at < theirs.end
            and self._kv.origin == other._kv.origin
            and self.tokens[: at + 1] == other.tokens[: at + 1]
        )

    def bytes_needed(self) -> int:
        return self._kv.sequence.bytes_needed(self.pending)

    def peak_bytes(self) -> int:
        return SequenceDescriptor(self._kv.pool).bytes_needed(len(self.tokens))

    def reserve(self, cost: int) -> Segment:
        sequence = self._kv.sequence
        sequence.reserve(cost)
        tokens = self.tokens[sequence.seen : sequence.end]
        last = sequence.end == len(self.tokens)
        return Segment(tokens, sequence.seen, sequence.block_ids(), wants_logits=last)

    def run(self, items: list[Segment]) -> Sequence[Logits | None]:
        return self._decoder.step(self._kv.pool.arenas, items)

    def finish(self, result: Logits | None) -> None:
        self.computed += self._kv.sequence.in_flight
        self._publish()
        self._kv.sequence.advance()
        self.result = result

    def abort(self) -> None:
        self._kv.sequence.truncate(self._kv.sequence.seen)

    def preempt(self) -> bool:
        """First this turn's own rows go; asked again, so do those that it inherited."""
        if self._kv.sequence.seen > self._inherited:
            self._cut(self._inherited)
            return True
        if not self._holds_committed:
            return False
        self._cut(0)
        self._kv.commit()
        self._inherited, self._holds_committed = 0, False
        return True

    def start_over(self) -> bool:
        """Copying a shared last page takes one page more than computing every row afresh."""
        if self._started_over:
            return False
        self._started_over = True
        while self.preempt():
            pass
        return True

    def _cut(self, length: int) -> None:
        sequence = self._kv.sequence
        sequence.truncate(length if sequence.can_truncate(length) else 0)
        self._published = min(self._published, sequence.seen // PAGE_TOKENS)

    def _enter(self, scope: Scope) -> None:
        self._scope = scope
        namespace = digest((scope.namespace, self._salt))
        # Rows from other kernels or another salt serve this session, but no other.
        shareable = self._kv.sequence.seen == 0 or self._kv.origin == namespace.hex()
        self._kv.origin = namespace.hex() if shareable else None
        if shareable and scope.prefixes:
            self._lineage = Lineage(namespace, self.tokens)

    def _publish(self) -> None:
        """Offer the prefix index every filled row that it may not know yet."""
        if not (self._scope and self._scope.prefixes and self._lineage):
            return
        sequence = self._kv.sequence
        firsts = [sequence.first_page(group) for group in range(len(sequence.tables))]
        for page in range(max(self._published, *firsts), pages_for(sequence.end)):
            self._scope.prefixes.publish(
                self._lineage.key_before(page),
                self._lineage.page_tokens(page, sequence.end),
                [table[page - first] for table, first in zip(sequence.tables, firsts, strict=True)],
            )
        self._published = sequence.end // PAGE_TOKENS
