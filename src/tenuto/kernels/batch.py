"""What goes into a decoder's step and what comes out, whichever kernels run it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.kernels.architecture import Architecture, DeltaNet, Role
from tenuto.memory.layout import PAGE_TOKENS, CacheGroup
from tenuto.memory.window import Window

Lora = Mapping[tuple[Role, int], tuple[Tensor, Tensor]]
"""(projection, layer) -> (A [rank, inputs], B [outputs, rank]), which add B @ A to its weight.

For experts, both have a first dimension more, with a matrix for each expert.
"""

Adapter = object
"""A `Lora` and its scale, in the form that one decoder runs."""


@dataclass(slots=True)
class Carry:
    """A sequence's recurrent state on either side of a segment. The step only reads `before`."""

    before: Any
    """None at the start of the sequence."""
    after: Any = None


@dataclass(kw_only=True)
class Carrying:
    """What a decoder carries of a sequence from one step to the next, beside its pages."""

    nbytes: int = 0
    layout: str = ""
    """Stored state of another layout is computed again."""
    slot_shape: tuple[int, ...] | None = None
    """If set, a `Carry` has two slots, float32 tensors of this shape on the decoder's device, and
    the step fills the second. If not, `before` is a `Blob`, and the step sets `after`."""
    token_by_token: bool = False
    """Whether each token after a sequence's first segment takes a forward pass of its own."""

    @staticmethod
    def of(shape: Architecture) -> "Carrying | None":
        if shape.delta_net is None:
            return None
        slot = shape.delta_net.slot_shape
        return Carrying(nbytes=4 * math.prod(slot), layout="delta_net/1", slot_shape=slot)


class Segment(NamedTuple):
    """A run of one sequence's tokens in a ragged batch."""

    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`; the rows before it are already in the pages."""
    tables: Sequence[Sequence[int]]
    """For each cache group, the pages of a window's first tokens, then those up to the last
    token's. Pages between that no token here sees may be absent. If none is, more may follow."""
    wanted: int
    """After how many of the last tokens to score what follows."""
    embeddings: NDArray[np.float32] | None = None
    """[n, hidden]: the first layer's input for each negative id in `tokens`, in order."""
    window: Window | None = None
    """Limits what tokens see, in the groups that have no sliding window of their own, and lets
    positions pass the context. Keys keep their positions; a query scores the first tokens as if
    the gap after them were closed."""
    adapter: Adapter | None = None
    carry: Carry | None = None
    sampler: Any = None
    """From `Runner.sampler`. It chooses the token at position `end`, and one for each draft."""
    masked: bool = False
    """Whether `Step.sample` will have a mask for it."""
    uncollected: bool = False
    """Whether its one token is the sampler's latest choice, in place of the one in `tokens`."""
    targets: Sequence[int] = ()
    """With no sampler, the token whose logprob is asked for in each wanted row, or none."""
    keeps_rows: bool = False
    """Whether the last token's logits and hidden state go to the host whole."""
    ranks: int = 0
    """With `targets`, how many of the likeliest tokens to give for each wanted row."""
    drafts: Sequence[NDArray[np.uint32] | None] = ()
    """This many of the last tokens are guesses. Each is the mask, if any, for the choice after its
    guess. Only a runner that does not overlap takes them."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def attention_span(self, group: CacheGroup, position: int) -> tuple[int, int]:
        """(first, low): a token sees those up to itself that are before `first` or from `low`."""
        if group.window:
            return 0, max(0, position + 1 - group.window)
        return (self.window.first, self.window.start(position)) if self.window else (0, 0)

    def absent(self, table: Sequence[int]) -> int:
        """How many pages a table leaves out after those of the first tokens."""
        return max(0, -(-self.end // PAGE_TOKENS) - len(table))


class Logits(NamedTuple):
    """The scores of a sequence's next token. Later steps leave them as they are."""

    values: NDArray[np.float32]
    best: int
    """The highest-scoring token, and the lowest of those that tie."""
    log_total: float
    """logsumexp(values), so that a token's logprob is its value less this."""
    hidden: NDArray[np.float32] | None = None
    """The head's input, if a segment of the step `keeps_rows`."""

    @classmethod
    def of(cls, scores: Tensor, hidden: Tensor | None = None) -> "Logits":
        row = None if hidden is None else hidden.numpy()
        return cls(scores.numpy(), int(scores.argmax()), float(scores.logsumexp(0)), row)

    def logprob(self, token: int) -> float:
        return float(self.values[token]) - self.log_total


def check_segment(segment: Segment, shape: Architecture, groups: Sequence[CacheGroup]) -> None:
    """Refuse a segment that does not fit the model, or whose tables lack a page that it sees."""
    tokens, start, tables, wanted, embeddings, window = segment[:6]
    end = start + len(tokens)
    length = min(end, window.total) if window else end
    if length > shape.max_context:
        raise ContextOverflow(f"{length} tokens exceed the context of {shape.max_context}")
    if len(tables) != len(groups):
        raise InvalidInput(f"a segment needs {len(groups)} tables, not {len(tables)}")
    for number, table in enumerate(tables):
        first, low = segment.attention_span(groups[number], start)
        if not 0 <= start < end <= (len(table) + (low - first) // PAGE_TOKENS) * PAGE_TOKENS:
            raise InvalidInput(f"{len(table)} pages cannot hold what tokens {start} to {end} see")
    if shape.delta_net and not (segment.carry and (segment.carry.before is None) == (start == 0)):
        raise InvalidInput(f"a segment at {start} needs a carry, with the state before it if any")
    if not 0 <= wanted <= len(tokens):
        raise InvalidInput(f"a segment of {len(tokens)} tokens cannot score {wanted}")
    if max(tokens) >= shape.vocab_size:
        raise InvalidInput(f"token ids must be from 0 to {shape.vocab_size - 1}")
    if embeddings is not None or min(tokens) < 0:
        needed = (sum(token < 0 for token in tokens), shape.hidden)
        if (given := getattr(embeddings, "shape", None)) != needed:
            raise InvalidInput(f"negative token ids need embeddings of {needed}, not {given}")


def slot_addresses(
    carries: Sequence[Any], net: DeltaNet, device: torch.device
) -> NDArray[np.int64]:
    """[carry, before and after], with 0 for none. Kernels use them with no further check."""

    def address(slot: object) -> int:
        if not (
            isinstance(slot, Tensor)
            and (slot.shape, slot.dtype, slot.device) == (net.slot_shape, torch.float32, device)
            and slot.is_contiguous()
        ):
            raise InvalidInput(f"a slot must be a float32 tensor of {net.slot_shape} on {device}")
        return slot.data_ptr()

    table = [(0 if c.before is None else address(c.before), address(c.after)) for c in carries]
    if len({after for _, after in table} - {before for before, _ in table}) < len(table):
        raise InvalidInput("each segment must write a slot that no other reads or writes")
    return np.array(table, np.int64)


def check_lora(lora: Lora, shape: Architecture) -> None:
    for (role, layer), (a, b) in lora.items():
        if (role, layer) not in shape.linears:
            raise InvalidInput(
                f"the adapter changes the {role} of layer {layer}, which is not a linear layer "
                f"that this model has in its layers 0 to {shape.layers - 1}"
            )
        (*experts, outputs, inputs), rank = shape.shape(role, layer), a.shape[-2:-1]
        fits = a.shape == (*experts, *rank, inputs) and b.shape == (*experts, outputs, *rank)
        if not (a.numel() and fits):
            raise InvalidInput(
                f"the adapter's {role} of layer {layer} is {tuple(b.shape)} @ {tuple(a.shape)}, "
                f"but the model's is {(outputs, inputs)}; use an adapter made for this model"
            )
