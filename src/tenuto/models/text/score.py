"""The logprobs of given tokens: a prefill whose rows are all wanted."""

from collections.abc import Sequence
from math import isnan
from typing import Any

from tenuto.kernels.batch import Segment
from tenuto.kernels.runner import Output
from tenuto.models.text.forward import Forward, TokenSequence, not_finite
from tenuto.ops.reply import Scores

TILE_ROWS = 128
"""The most rows of logits that one step computes for a sequence."""


class Score(Forward):
    """Yield this to get the logprob of each of `targets`, as they follow the sequence,
    and the `ranks` likeliest tokens in the place of each."""

    def __init__(self, sequence: TokenSequence, targets: Sequence[int], ranks: int = 0) -> None:
        tokens = sequence.tokens[:]
        tokens.extend(targets[:-1])
        self._likeliest: list[list[tuple[int, float]]] = []
        self.result = Scores(list(targets), [], self._likeliest if ranks else ())
        self._targets, self._ranks = targets, ranks
        self._context_end = sequence.skipped + len(sequence.tokens)
        super().__init__(sequence._replace(tokens=tokens), wanted=len(targets))

    def _span(self) -> int:
        return self._cache.span(min(self._end, self._first_wanted + TILE_ROWS)) if self._end else 0

    def _ask(self, tokens: Sequence[int], start: int, embeddings: Any) -> Segment:
        wanted = max(start + len(tokens) - self._first_wanted, 0)
        first = self._first_wanted + 1 - self._context_end
        targets = self._targets[first : first + wanted]
        segment = super()._ask(tokens, start, embeddings)
        return segment._replace(wanted=wanted, targets=targets, ranks=self._ranks)

    def _accept(self, output: Output) -> None:
        if any(map(isnan, output.logprobs)):
            raise not_finite()
        self.result.logprobs.extend(output.logprobs)
        self._likeliest += output.ranked
