"""How a sequence's tokens are chosen, and that choice on the host."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tenuto.kernels.batch import Logits

Mask = NDArray[np.uint32]
"""The tokens that may be chosen: bit `t % 32` of word `t // 32` is set for each token `t`."""

_FIRST_CANDIDATES = 256


@dataclass(frozen=True)
class SamplingParams:
    """Applied in this order: penalties, bias, a mask, temperature, `top_k`, `top_p`, `min_p`."""

    max_tokens: int
    """With 0, the prompt is only read."""
    min_tokens: int = 0
    """None of `stop_token_ids` is chosen until there are this many."""
    stop_token_ids: frozenset[int] = frozenset()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    """A share of the likeliest token's probability."""
    seed: int = 0
    """Below 2**63. With a token's position, it is all that the token's randomness depends on."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """These two count the tokens chosen under these parameters."""
    repetition_penalty: float = 1.0
    """This counts the prompt too."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = 0


class HostSampler:
    """Chooses one sequence's tokens from whole rows of logits."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self.params = params
        self._chosen: Counter[int] = Counter()
        self._repeats = params.repetition_penalty != 1
        self._counts = bool(params.presence_penalty or params.frequency_penalty)
        # Negative ids stand for media.
        self._context = {token for token in prompt if token >= 0} if self._repeats else set()

    def pick(self, logits: Logits, position: int, mask: Mask | None = None) -> int:
        scores = self._adjusted(logits.values)
        if mask is not None:
            allowed = np.unpackbits(mask.view(np.uint8), count=len(scores), bitorder="little")
            scores = np.where(allowed, scores, -np.inf)
        if self.params.temperature:
            token = self._draw(scores, position)
        else:
            token = logits.best if scores is logits.values else int(scores.argmax())
        if self._counts:
            self._chosen[token] += 1
        if self._repeats:
            self._context.add(token)
        return token

    def _adjusted(self, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        params = self.params
        if not (self._context or self._chosen or params.logit_bias):
            return scores
        scores = scores.copy()
        if self._context:
            seen, penalty = list(self._context), params.repetition_penalty
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if self._chosen:
            counts = np.array(list(self._chosen.values()))
            penalties = params.presence_penalty + params.frequency_penalty * counts
            scores[list(self._chosen)] -= penalties
        if params.logit_bias:
            scores[list(params.logit_bias)] += list(params.logit_bias.values())
        return scores

    def _draw(self, scores: NDArray[np.float32], position: int) -> int:
        # The floor keeps a vanishing temperature from rounding to 0 in float32.
        temperature = np.float32(max(self.params.temperature, 1e-20))
        weights = np.exp((scores - scores.max()) / temperature)
        candidates = self._candidates(weights)
        if candidates is not None:
            weights = weights[candidates]
        if self.params.min_p:
            weights[weights < self.params.min_p] = 0
        totals = np.cumsum(weights, dtype=np.float64)
        uniform = np.random.default_rng((self.params.seed, position)).random()
        index = int(np.searchsorted(totals, uniform * totals[-1], side="right"))
        return index if candidates is None else int(candidates[index])

    def _candidates(self, weights: NDArray[np.float32]) -> NDArray[np.intp] | None:
        """The tokens that `top_k` and then `top_p` leave, likeliest first; None for all."""
        top_k, top_p = self.params.top_k, self.params.top_p
        if 0 < top_k < len(weights):
            best = _largest(weights, top_k)
            mass = top_p * weights[best].sum(dtype=np.float64)
        elif top_p < 1:
            # Sorting the whole vocabulary is slow, and the nucleus is nearly always small.
            mass, count = top_p * weights.sum(dtype=np.float64), _FIRST_CANDIDATES
            while weights[best := _largest(weights, count)].sum() < mass and count < len(weights):
                count *= 8
        else:
            return None
        return best[: np.searchsorted(np.cumsum(weights[best], dtype=np.float64), mass) + 1]


def likeliest(logits: Logits, count: int) -> list[tuple[int, float]]:
    tokens = _largest(logits.values, count).tolist() if count else []
    return [(token, logits.logprob(token)) for token in tokens]


def _largest(weights: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Ties go to the lower token, whichever way NumPy partitions."""
    count = min(count, len(weights))
    tokens = np.flatnonzero(weights >= np.partition(weights, -count)[-count])
    return tokens[np.argsort(-weights[tokens], kind="stable")][:count]
