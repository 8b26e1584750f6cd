"""Generation as one piece of work, which runs on over many steps."""

from collections.abc import Sequence
from contextlib import suppress
from math import ceil, isnan
from typing import Any, Protocol, Self

import numpy as np

from tenuto.errors import InvalidInput
from tenuto.kernels.batch import Segment
from tenuto.kernels.runner import Output
from tenuto.kernels.sampling import Mask, SamplingParams
from tenuto.models.text.drafts import LARGEST_BATCH, Drafter
from tenuto.models.text.forward import Forward, TokenSequence, not_finite
from tenuto.ops.work import Scope

UNREAD_TOKENS = 32
"""How many tokens gather before they go to a turn that is in no hurry for them."""
LONGEST_REPLAY = 8
"""A cache that wrong drafts have left further behind than this catches up without any."""


class Constraint(Protocol):
    """One reply's place in a grammar."""

    def mask(self) -> Mask: ...

    def accept(self, token: int) -> bool:
        """Says whether the reply is now complete."""
        ...

    def copy(self) -> Self: ...


class Generate(Forward):
    """Yield this until it is `finished`, to get the tokens accepted since it was last yielded.

    They come after each step if the turn is streamed or `eager`. With `keeps_rows`, `outputs` also
    have each token's logits and hidden state. Otherwise a step may check a `drafter`'s guesses.
    """

    __slots__ = (
        "_constraint", "_drafter", "_keeps_rows", "_last_end", "_prompt_computed", "_sampler",
        "_taken", "accepted_drafts", "eager", "finished", "outputs", "params", "rejected_drafts",
        "stopped",
    )  # fmt: skip

    def __init__(
        self,
        sequence: TokenSequence,
        params: SamplingParams,
        constraint: Constraint | None = None,
        *,
        eager: bool = False,
        keeps_rows: bool = False,
        drafter: Drafter | None = None,
    ) -> None:
        super().__init__(sequence, wanted=min(params.max_tokens, 1))
        self.outputs: list[Output] = []
        """One for each accepted token. `tokens` has the prompt, and then these."""
        self.finished = False
        self.stopped = False
        """Whether a stop token or the constraint ended it, as against `max_tokens`."""
        self.accepted_drafts = self.rejected_drafts = 0
        self._prompt_computed: int | None = None
        self.params, self._constraint = params, constraint
        self.eager, self._keeps_rows = eager, keeps_rows
        self._drafter = None if keeps_rows or self._runner.overlaps else drafter
        self._sampler = self._runner.sampler(params, self.tokens) if params.max_tokens else None
        self._last_end = self._prompt_end + params.max_tokens - 1
        self._taken = len(self.tokens)
        self._mask = self._mask_after(constraint, 0)

    @property
    def prompt_computed(self) -> int:
        """How many tokens it took to reach the first output."""
        return self.computed if self._prompt_computed is None else self._prompt_computed

    def take_result(self) -> Sequence[int]:
        new, self._taken = self.tokens[self._taken :], len(self.tokens)
        self.finished = self._sampler is None
        if not self.finished:
            self.pending = self._span() or 1
        return new

    def _ask(self, tokens: Sequence[int], start: int, embeddings: Any) -> Segment:
        uncollected = self._uncollected is not None
        end = start + (len(tokens) or 1)
        if end <= self._first_wanted:
            return super()._ask(tokens, start, embeddings)
        cache = self._cache
        masked = self._constraint is not None or end - self._prompt_end < self.params.min_tokens
        segment = Segment(
            (0,) if uncollected else tokens,
            start,
            cache.tables,
            1,
            embeddings,
            cache.sequence.window,
            self._sequence.adapter,
            cache.carry,
            self._sampler,
            masked,
            uncollected,
            (),
            self._keeps_rows,
        )
        if self._drafter and self._batch_size <= LARGEST_BATCH and end > self._prompt_end:
            return self._with_drafts(segment, self._drafter)
        return segment

    def _with_drafts(self, segment: Segment, drafter: Drafter) -> Segment:
        """They take only rows that are reserved already, so they need no memory."""
        most = min(self._cache.sequence.end, self._last_end) - segment.end
        if most <= 0 or len(segment.tokens) > LONGEST_REPLAY:
            return segment
        guesses = drafter.draft(self.tokens, most, self._batch_size)
        if not guesses:
            return segment
        masks = self._masks_along(guesses)
        tokens = [*segment.tokens, *guesses[: len(masks)]]
        return segment._replace(tokens=tokens, wanted=1 + len(masks), drafts=masks)

    def _masks_along(self, guesses: list[int]) -> list[Mask | None]:
        """The one after each guess, for as long as the reply could go on from it."""
        constraint = self._constraint and self._constraint.copy()
        mask, masks = self._mask, list[Mask | None]()
        # A grammar may prove too complex down a path that the reply never takes.
        with suppress(InvalidInput):
            for token in guesses:
                is_allowed = mask is None or mask[token // 32] >> token % 32 & 1
                if not is_allowed or self._ends_reply(token, constraint):
                    break
                mask = self._mask_after(constraint, len(self.outputs) + len(masks) + 1)
                masks.append(mask)
        return masks

    def finish(self, result: Any) -> None:
        if (segment := self._segment) and segment.drafts:
            outputs: list[Output] = [result, *result.after_drafts]
            *right, result = outputs
            for output in right:
                self._accept(output)
            self.accepted_drafts += len(right)
            if wrong := len(segment.drafts) - len(right):
                self.rejected_drafts += wrong
                self._cache.reject_drafts()
                self._segment = segment._replace(tokens=segment.tokens[:-wrong])
        Forward.finish(self, result)

    def _launched(self, end: int) -> None:
        self._first_wanted = end
        if end < self._last_end:
            self._end = end + 1
        if end == self._prompt_end:
            self._prompt_computed = self.computed

    def _accept(self, output: Output) -> None:
        if isnan(output.logprobs[0]):
            raise not_finite()
        token, params = output.token_ids[0], self.params
        self.tokens.append(token)
        self.outputs.append(output)
        self.stopped = self._ends_reply(token, self._constraint)
        if self.stopped or len(self.outputs) == params.max_tokens:
            self._end, self._sampler = 0, None
        elif self._mask is not None:
            self._mask = self._mask_after(self._constraint, len(self.outputs))

    def _ends_reply(self, token: int, constraint: Constraint | None) -> bool:
        return token in self.params.stop_token_ids or bool(constraint and constraint.accept(token))

    def _is_due(self) -> bool:
        waiting = len(self.tokens) - self._taken
        return waiting >= (1 if self.eager else UNREAD_TOKENS)

    def _enter(self, scope: Scope) -> None:
        super()._enter(scope)
        self.eager |= scope.streaming

    def _mask_after(self, constraint: Constraint | None, count: int) -> Mask | None:
        """For the choice that follows `count` tokens of the reply."""
        mask = constraint.mask() if constraint else None
        if count < self.params.min_tokens:
            return _without(mask, self.params.stop_token_ids, self._sequence.decoder.vocab_size)
        return mask


def _without(mask: Mask | None, tokens: frozenset[int], vocab_size: int) -> Mask | None:
    """The mask less these tokens, unless it allows no other."""
    allowed = np.zeros(ceil(vocab_size / 32) * 32, np.uint8)
    allowed[:vocab_size] = 1
    allowed[[token for token in tokens if token < vocab_size]] = 0
    rest = np.packbits(allowed, bitorder="little").view(np.uint32)
    if mask is not None:
        rest &= mask
    return rest if mask is None or rest.any() else mask
