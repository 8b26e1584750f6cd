"""Chooses each next token. A turn has its own random stream, so a seed ignores the batch."""

from collections import Counter

import numpy as np

from tenuto.identity import digest
from tenuto.kernels.batch import Logits
from tenuto.models.chat.options import Options

_FIRST_CANDIDATES = 256


class Sampler:
    def __init__(self, options: Options, prompt: list[int]) -> None:
        self._options = options
        seed = None if options.seed is None else int.from_bytes(digest(options.seed))
        self._random = np.random.default_rng(seed)
        self._generated: Counter[int] = Counter()
        # Negative ids stand for media.
        penalised = prompt if options.repetition_penalty != 1 else []
        self._context = {token for token in penalised if token >= 0}
        self._penalises_counts = bool(options.presence_penalty or options.frequency_penalty)

    def pick(self, logits: Logits, allowed: np.ndarray | None = None) -> int:
        scores = self._adjusted(logits.values)
        if allowed is not None:
            scores = np.where(allowed, scores, -np.inf)
        if self._options.temperature:
            token = self._sample(scores)
        else:
            token = logits.best if scores is logits.values else int(scores.argmax())
        self._generated[token] += 1
        if self._context:
            self._context.add(token)
        return token

    def _adjusted(self, scores: np.ndarray) -> np.ndarray:
        options = self._options
        if not (self._context or self._penalises_counts or options.logit_bias):
            return scores
        scores = scores.copy()
        if self._context:
            seen, penalty = list(self._context), options.repetition_penalty
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if self._penalises_counts and self._generated:
            counts = np.array(list(self._generated.values()))
            penalties = options.presence_penalty + options.frequency_penalty * counts
            scores[list(self._generated)] -= penalties
        if options.logit_bias:
            scores[list(options.logit_bias)] += list(options.logit_bias.values())
        return scores

    def _sample(self, scores: np.ndarray) -> int:
        # The floor keeps a vanishing temperature from rounding to 0 in float32.
        temperature = np.float32(max(self._options.temperature, 1e-20))
        weights = np.exp((scores - scores.max()) / temperature)
        candidates = self._candidates(weights)
        totals = np.cumsum(weights if candidates is None else weights[candidates], dtype=np.float64)
        index = int(np.searchsorted(totals, self._random.random() * totals[-1], side="right"))
        return index if candidates is None else int(candidates[index])

    def _candidates(self, weights: np.ndarray) -> np.ndarray | None:
        """The tokens that `top_k` and then `top_p` leave, likeliest first; None for all."""
        top_k, top_p = self._options.top_k, self._options.top_p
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
    return [(token, float(logits.values[token]) - logits.log_total) for token in tokens]


def _largest(weights: np.ndarray, count: int) -> np.ndarray:
    """Ties go to the lower token, whichever way NumPy partitions."""
    count = min(count, len(weights))
    tokens = np.flatnonzero(weights >= np.partition(weights, -count)[-count])
    return tokens[np.argsort(-weights[tokens], kind="stable")][:count]
