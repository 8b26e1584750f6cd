"""Runs a decoder's steps over one pool, from segments to tokens and their scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import isfinite, nan
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tenuto.kernels.batch import Adapter, Logits, Lora, Segment
from tenuto.kernels.sampling import HostSampler, Mask, SamplingParams, likeliest
from tenuto.memory.layout import CacheGroup


class Output(NamedTuple):
    """What a step gives for one segment. Logprobs are from before any sampling parameter."""

    token_ids: Sequence[int]
    """The sampler's choice, or else the segment's `targets`."""
    logprobs: Sequence[float]
    """One for each of those. It is NaN where the model's scores were not finite."""
    top_logprobs: Sequence[tuple[int, float]] = ()
    """The likeliest tokens, if the sampler's parameters ask for any; ties go to the lower."""
    logits: NDArray[np.float32] | None = None
    hidden: NDArray[np.float32] | None = None
    """With `keeps_rows`, the last token's logits, and the head's input that they came from."""
    ranked: Sequence[list[tuple[int, float]]] = ()
    """With `ranks`, the likeliest tokens in the place of each target."""
    after_drafts: Sequence[Any] = ()
    """The next outputs, for as long as each choice equals its draft."""


class Step(Protocol):
    """A forward pass that has begun. Call `sample` once, and then `collect` at most once."""

    def sample(self, masks: Mapping[int, Mask]) -> None:
        """`masks` has one for each segment that is `masked`, by its place in the batch."""
        ...

    def collect(self) -> Sequence[Output | None]:
        """Wait for the step. A segment that wants no row gives None."""
        ...


class Runner(Protocol):
    overlaps: bool
    """Whether a step should begin before the last is collected. Its segments may then be
    `uncollected`. Steps run in the order of `forward`, and may be collected late, or never."""

    def sampler(self, params: SamplingParams, prompt: Sequence[int]) -> object:
        """What one sequence's segments name as their `sampler`. It is freed once it is dropped."""
        ...

    def forward(self, segments: Sequence[Segment]) -> Step:
        """Write the segments' keys and values into their pages, and attend to them in place.

        Segments may read the same pages, a partly filled one too, and rows that no token sees may
        hold anything. If this raises, running the segments again does no harm.
        """
        ...


class Decoder(Protocol):
    """A model's weights and arithmetic. It holds no state, so engines and threads may share it."""

    cache_groups: tuple[CacheGroup, ...]
    max_context: int
    vocab_size: int
    device: str
    arithmetic: str
    """Differs between two decoders of one checkpoint whenever their bits could."""

    def runner(self, arenas: Sequence[Any]) -> Runner:
        """Only the first call for a pool may be slow, and an engine makes that as it starts."""
        ...

    def adapter(self, lora: Lora, scale: float) -> Adapter:
        """Prepare `scale` times a LoRA for segments to name. It is freed once it is dropped."""
        ...


class HostDecoder(ABC):
    """A decoder whose steps are synchronous, and leave their logits on the host."""

    @abstractmethod
    def step(self, arenas: Sequence[Any], segments: Sequence[Segment]) -> list[Logits]:
        """As `Runner.forward`, giving each segment's `wanted` rows in turn. It may be repeated."""

    def runner(self, arenas: Sequence[Any]) -> Runner:
        return HostRunner(self, arenas)


class HostRunner:
    overlaps = False

    def __init__(self, decoder: HostDecoder, arenas: Sequence[Any]) -> None:
        self._decoder, self._arenas = decoder, arenas

    def sampler(self, params: SamplingParams, prompt: Sequence[int]) -> HostSampler:
        return HostSampler(params, prompt)

    def forward(self, segments: Sequence[Segment]) -> Step:
        return _HostStep(segments, self._decoder.step(self._arenas, segments))


class _HostStep:
    def __init__(self, segments: Sequence[Segment], rows: list[Logits]) -> None:
        self._segments, self._rows = segments, rows
        self._outputs: list[Output | None] = []

    def sample(self, masks: Mapping[int, Mask]) -> None:
        end = 0
        for index, segment in enumerate(self._segments):
            rows = self._rows[end : (end := end + segment.wanted)]
            self._outputs.append(_output(segment, rows, masks.get(index)) if rows else None)

    def collect(self) -> Sequence[Output | None]:
        return self._outputs


def _output(segment: Segment, rows: list[Logits], mask: Mask | None) -> Output:
    if segment.drafts:
        return _check_drafts(segment, rows, mask)
    last, sampler = rows[-1], segment.sampler
    if sampler is None:
        logprobs = list(map(Logits.logprob, rows, segment.targets))
        ranked = [likeliest(row, segment.ranks) for row in rows] if segment.ranks else ()
        output = Output(segment.targets, logprobs, ranked=ranked)
    else:
        output = _choose(sampler, last, segment.end, mask)
    if segment.keeps_rows:
        return output._replace(logits=last.values.copy(), hidden=last.hidden)
    return output


def _check_drafts(segment: Segment, rows: list[Logits], mask: Mask | None) -> Output:
    """Each choice is the one that a step of its own would make, so drafts change no output."""
    count, sampler = len(segment.drafts), segment.sampler
    outputs = [_choose(sampler, rows[0], segment.end - count, mask)]
    guesses = segment.tokens[-count:]
    for guess, row, mask_after in zip(guesses, rows[1:], segment.drafts, strict=True):
        if outputs[-1].token_ids[0] != guess:
            break
        outputs.append(_choose(sampler, row, segment.end - count + len(outputs), mask_after))
    return outputs[0]._replace(after_drafts=outputs[1:])


def _choose(sampler: HostSampler, row: Logits, position: int, mask: Mask | None) -> Output:
    if not isfinite(row.log_total):
        return Output((0,), (nan,))
    token = sampler.pick(row, position, mask)
    return Output((token,), (row.logprob(token),), likeliest(row, sampler.params.top_logprobs))
