"""What goes into a decoder's step and what comes out, whichever kernels run it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tenuto.memory.layout import Arena, CacheGroup


class Segment(NamedTuple):
    """A run of one sequence's tokens in a ragged batch."""

    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`; the rows before it are already in the pages."""
    tables: Sequence[Sequence[int]]
    """For each cache group, the pages that cover every position up to the last token's."""
    wants_logits: bool
    """Whether to score what follows the last token."""


class Logits(NamedTuple):
    """The scores of a sequence's next token. Later steps leave them as they are."""

    values: NDArray[np.float32]
    best: int
    """The highest-scoring token, and the lowest of those that tie."""
    log_total: float
    """logsumexp(values), so that a token's logprob is its value less this."""


class Decoder(Protocol):
    """A model's weights and arithmetic. It holds no state, so engines and threads may share it."""

    cache_groups: tuple[CacheGroup, ...]
    max_context: int
    vocab_size: int
    arithmetic: str
    """Differs between two decoders of one checkpoint whenever their bits could."""

    def step(self, arenas: Sequence[Arena], segments: Sequence[Segment]) -> list[Logits | None]:
        """Write the segments' keys and values into their pages, and attend to them in place.

        Repeating a step changes nothing. Segments may read the same pages, a partly filled one
        too, and rows past the end of a sequence may hold anything.
        """
        ...
