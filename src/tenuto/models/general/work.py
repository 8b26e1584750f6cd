"""The work of a turn whose cache cannot be cut to a token."""

from collections.abc import Sequence
from typing import Any

from tenuto.identity import digest
from tenuto.kernels.batch import Logits, Segment
from tenuto.memory.pool import PagePool
from tenuto.memory.prefix import Lineage
from tenuto.memory.sequence import SequenceDescriptor
from tenuto.models.chat.context import Prompt
from tenuto.models.general.checkpoints import Checkpoints
from tenuto.models.general.decoder import GeneralDecoder
from tenuto.models.general.sharing import SharedCheckpoints
from tenuto.ops.work import Call, Scope, Work
from tenuto.state.blob import Blob

ANCHOR_MARGIN = 16
"""A template's opening of the reply, which it may render otherwise later, fits in this."""
STEPPED_SLICE = 8
"""Tokens a step, where each takes a forward pass of its own."""

_NO_PAGES = PagePool()


class Recurrence(Work):
    """`Forward` for recurrent state: it goes back to a checkpoint, and replays from there."""

    divisible = True

    def __init__(self, decoder: GeneralDecoder, state: Any, prompt: Prompt) -> None:
        assert decoder.carrying
        self.batch = id(decoder)
        self.computed = 0
        self._decoder, self._carrying, self._prompt = decoder, decoder.carrying, prompt
        self._kv = state.kv if decoder.cache_groups else None
        self._holds_committed = True
        self._has_looked = False
        self._shared: SharedCheckpoints | None = None
        self._checkpoints = Checkpoints(state, self._carrying.layout)
        if self._kv is None:
            self._sequence = SequenceDescriptor(_NO_PAGES)
            self._sequence.seen = self._checkpoints.position
        else:
            self._sequence = self._kv.sequence
        # The last token always runs, since its logits are wanted.
        self._go_back(min(prompt.reusable, len(prompt.tokens) - 1))
        self._inherited = self._sequence.seen
        self._set_anchor(self._inherited)

    @property
    def pending(self) -> int:
        """Up to where the next slice must end."""
        seen = self._sequence.seen
        left = (self._anchor if seen < self._anchor else len(self._prompt.tokens)) - seen
        return min(left, STEPPED_SLICE) if seen and self._carrying.token_by_token else left

    @property
    def holds_committed(self) -> bool:
        return self._holds_committed

    def look_up(self, scope: Scope) -> None:
        if self._has_looked:
            return
        self._has_looked, checkpoints = True, self._checkpoints
        namespace = digest((scope.namespace, self._prompt.salt))
        # State from other kernels or another salt serves this session, but no other.
        shareable = not checkpoints.position or checkpoints.origin == namespace.hex()
        checkpoints.origin = namespace.hex() if shareable else None
        if not (shareable and scope.prefixes):
            return
        tokens, sequence = self._prompt.tokens, self._sequence
        self._shared = SharedCheckpoints(scope.pool, scope.prefixes, Lineage(namespace, tokens))
        found = self._shared.find(sequence.seen, len(tokens) - 1)
        if found and self._carry_bytes() <= scope.pool.budget.available // 2:
            self._set_anchor(found.position)
            checkpoints.advance(found.position, found.carry)
            if found.pages:
                sequence.adopt(found.pages)
            sequence.seen = found.position

    def share(self) -> None:
        """Offer other sessions the checkpoints from which this chat may go on."""
        if self._shared:
            positions = {self._anchor, self._sequence.seen}
            self._shared.offer(self._sequence, self._checkpoints.carries(positions))

    def bytes_needed(self) -> int:
        left = len(self._prompt.tokens) - self._sequence.seen
        return self._sequence.bytes_needed(left) + self._carry_bytes()

    def peak_bytes(self) -> int:
        rows = SequenceDescriptor(self._sequence.pool).bytes_needed(len(self._prompt.tokens))
        return rows + 2 * self._carry_bytes()

    def reserve(self, cost: int) -> tuple[Segment, Blob | None]:
        sequence, tokens, adapter = self._sequence, self._prompt.tokens, self._prompt.adapter
        sequence.reserve(cost)
        start, end, tables = sequence.seen, sequence.end, sequence.block_ids()
        segment = Segment(tokens[start:end], start, tables, end == len(tokens), adapter=adapter)
        return segment, self._checkpoints.latest

    def run(self, items: list[tuple[Segment, Blob | None]]) -> Sequence[Any]:
        arenas = self._sequence.pool.arenas
        return [self._decoder.advance(arenas, each, blob and blob.view()) for each, blob in items]

    def finish(self, result: tuple[Logits | None, Any]) -> None:
        self.result, carry = result
        self.computed += self._sequence.in_flight
        self._sequence.advance()
        self._checkpoints.advance(self._sequence.seen, carry)

    def abort(self) -> None:
        self._sequence.truncate(self._sequence.seen)

    def preempt(self) -> bool:
        """First what this turn computed goes; asked again, so does what it inherited."""
        if self._sequence.seen > self._inherited:
            self._go_back(self._inherited)
            return True
        if not self._holds_committed:
            return False
        self._go_back(0)
        if self._kv is not None:
            self._kv.commit()
        self._inherited, self._holds_committed = 0, False
        return True

    def start_over(self) -> bool:
        """Without checkpoints to spare, a turn needs only its state before and after a step."""
        if self._checkpoints.is_frugal:
            return False
        self._checkpoints.is_frugal = True
        while self.preempt():
            pass
        return True

    def _set_anchor(self, start: int) -> None:
        self._anchor = max(len(self._prompt.tokens) - ANCHOR_MARGIN, start)
        self._checkpoints.keep_anchor(self._anchor)

    def _go_back(self, limit: int) -> None:
        self._sequence.truncate(self._checkpoints.go_back(limit))

    def _carry_bytes(self) -> int:
        return max(self._carrying.nbytes, self._checkpoints.latest_bytes)


class Recomputation(Call):
    """Runs every token again for each new one."""

    def __init__(self, decoder: GeneralDecoder, prompt: Prompt) -> None:
        super().__init__(decoder.recompute, (prompt.tokens, prompt.adapter))
        self._tokens = prompt.tokens
        self.computed = 0

    @property
    def pending(self) -> int:
        return 0 if self.computed == len(self._tokens) else len(self._tokens)

    def finish(self, result: Logits) -> None:
        self.result, self.computed = result, len(self._tokens)
