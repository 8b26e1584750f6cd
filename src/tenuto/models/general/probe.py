"""Finds out how a model's cache can be held, by trying each way against running with no cache."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tenuto.identity import digest
from tenuto.kernels.batch import Segment
from tenuto.memory.pool import PagePool
from tenuto.memory.sequence import SequenceDescriptor
from tenuto.models.general.attention import Paging, is_attention_only, plan_paging
from tenuto.models.general.carry import capture, map_tensors, tensors
from tenuto.models.general.decoder import CarriedCache, GeneralDecoder
from tenuto.models.general.loading import quietly
from tenuto.models.general.network import Network

_log = logging.getLogger("tenuto.models")

# A prompt, a further slice, then a decode.
_ENDS = (5, 8, 9)
# What rounding may add, as a share of the scores' spread.
_EXACT = 1e-3
_TOLERANCE: dict[object, float] = {torch.float16: 0.05, torch.bfloat16: 0.2}


def choose_decoder(network: Network, kv_dtype: torch.dtype | None) -> GeneralDecoder:
    tokens = [(37 * index + 41) % network.vocab_size for index in range(_ENDS[-1])]
    with quietly():
        for attempt in (_paged, _carried_whole):
            try:
                decoder = attempt(network, tokens, kv_dtype)
                _check(decoder, tokens, kv_dtype)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                _log.debug("%s does not suit: %r", attempt.__name__, error, exc_info=True)
            else:
                return decoder
    return GeneralDecoder(network)


def _paged(network: Network, tokens: list[int], kv_dtype: torch.dtype | None) -> GeneralDecoder:
    """Attention rows in pages, and whatever else there is carried."""
    given = DynamicCache(config=network.module.config)
    _, used = network.forward(tokens[: _ENDS[0]], 0, given)
    paging = plan_paging(given.layers, kv_dtype)
    if not paging.places:
        raise ValueError("it has no attention rows")
    carries = not is_attention_only(given.layers) or type(used) is not DynamicCache
    return GeneralDecoder(network, paging, CarriedCache() if carries else None)


def _carried_whole(network: Network, *_: object) -> GeneralDecoder:
    """The cache that the model makes for itself."""
    return GeneralDecoder(network, Paging((), {}), CarriedCache())


def _check(decoder: GeneralDecoder, tokens: list[int], kv_dtype: torch.dtype | None) -> None:
    """Completes `decoder.carrying`, and raises unless the decoder gives the model's own scores."""
    network, carrying, first = decoder.network, decoder.carrying, _ENDS[0]
    tolerance = max(_TOLERANCE.get(dtype, _EXACT) for dtype in (network.dtype, kv_dtype))
    one_page = sum(group.page_bytes for group in decoder.cache_groups)
    pool = PagePool(*decoder.cache_groups, memory=one_page or 1, device=network.device)
    sequence = SequenceDescriptor(pool)
    sequence.reserve(len(tokens))

    def run(start: int, end: int, carry: Any) -> tuple[Tensor, Any]:
        segment = Segment(tokens[start:end], start, sequence.block_ids(), wanted=1)
        own = map_tensors(carry, lambda _, each: each.clone())
        rows, cache = decoder.run(pool.arenas, segment, own)
        return rows[-1][0], cache

    carry, (_, cache) = None, run(0, first, None)
    if carrying:
        carrying.like, carry = cache, capture(cache)
        if not (held := tensors(carry)):
            raise ValueError("it returns no cache")
        carrying.nbytes = sum(tensor.nbytes for _, tensor in held)
        carrying.layout = digest(sorted({kind for kind, _ in held})).hex()

    undisturbed, _ = run(first, first + 1, carry)
    network.forward(tokens[::-1], 0, None)
    if not _error(run(first, first + 1, carry)[0], undisturbed) <= tolerance / 10:
        raise ValueError("it keeps state on its own layers, where another sequence changes it")

    if carrying:
        alone, among = (_heeded(carry, partial(run, first, end)) for end in (first + 1, _ENDS[1]))
        carrying.token_by_token = bool(alone - among)

    errors = []
    for start, end in pairwise(_ENDS):
        scores, cache = run(start, end, carry)
        carry = capture(cache) if carrying else None
        errors.append(_error(scores, network.recompute(tokens[:end])[0][0]))
    # In half precision, rounding can send one token to another expert.
    if not (all if tolerance == _EXACT else any)(error <= tolerance for error in errors):
        raise ValueError(f"its scores are off by {errors}")


def _error(scores: Tensor, expected: Tensor) -> float:
    allowed = expected > -1e4  # Some models rule tokens out.
    return float((scores - expected)[allowed].std() / expected[allowed].std())


def _heeded(carry: Any, run: Callable[[Any], tuple[Tensor, Any]]) -> set[str]:
    """The kinds of state that a forward pass reads: NaN in them reaches the scores.

    Mamba's scan over several tokens starts from zeros, an error that rounding could hide.
    """

    def spoil(spoilt: str, kind: str, tensor: Tensor) -> Tensor:
        return tensor * torch.nan if kind == spoilt and tensor.is_floating_point() else tensor

    kinds = {kind for kind, tensor in tensors(carry) if tensor.is_floating_point()}
    return {
        kind for kind in kinds if run(map_tensors(carry, partial(spoil, kind)))[0].isnan().any()
    }
