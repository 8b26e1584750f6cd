"""One sequence's sampling parameters, latest choice and penalties, in a tensor of its own."""

from collections.abc import Sequence

import numpy as np
import torch

from tenuto.errors import InvalidInput
from tenuto.kernels.sampling import SamplingParams
from tenuto.memory.devices import upload

LATEST, ENTRIES, SEED, _, TOP_K, COUNTS = range(6)
SHARPNESS, TOP_P, MIN_P, PRESENCE, FREQUENCY, REPETITION = range(6, 12)
"""The header: integers, then float32. Sharpness is 1 / temperature, or 0 for the greedy choice."""
HEADER = 16

TOKEN, CHOSEN, IN_PROMPT, BIAS = range(ENTRY_FIELDS := 4)
"""After the header comes an entry for each token that has a penalty or a bias."""

MOST_TOP_LOGPROBS = 20
_SPARE_ENTRIES = 256


class DeviceSampler:
    """Make it, and call `reserve`, on the stream that steps use."""

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], vocab: int, device: torch.device
    ) -> None:
        biased = np.fromiter(params.logit_bias, np.int64)
        if np.any((biased < 0) | (biased >= vocab)):
            raise InvalidInput(f"logit_bias takes token ids from 0 to {vocab - 1}")
        repeats = params.repetition_penalty != 1
        self.top_logprobs = params.top_logprobs
        self.counts = bool(repeats or params.presence_penalty or params.frequency_penalty)
        seen = np.array(prompt if repeats else (), np.int64)
        tokens = np.union1d(seen[seen >= 0], biased)  # Negative ids stand for media.
        self._most_entries, self._vocab = len(tokens), vocab

        room = len(tokens) + _SPARE_ENTRIES * self.counts
        array = np.zeros(HEADER + room * ENTRY_FIELDS, np.int32)
        array[SEED : SEED + 2] = np.array([params.seed], np.int64).view(np.int32)
        array[ENTRIES], array[COUNTS] = len(tokens), self.counts
        array[TOP_K] = params.top_k if 0 < params.top_k < vocab else vocab
        # The bounds keep the sharpness within float32, and above 0.
        sharpness = 1 / min(max(params.temperature, 1e-20), 1e20) if params.temperature else 0
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        floats = sharpness, params.top_p, params.min_p, *penalties
        array.view(np.float32)[SHARPNESS : REPETITION + 1] = floats
        if len(tokens):
            entries = array[HEADER:].reshape(-1, ENTRY_FIELDS)[: len(tokens)]
            entries[:, TOKEN], entries[:, IN_PROMPT] = tokens, np.isin(tokens, seen)
            biases = list(params.logit_bias.values())
            entries.view(np.float32)[np.searchsorted(tokens, biased), BIAS] = biases
        self._memory = upload(array, device)
        self.address = self._memory.data_ptr()

    def reserve(self) -> None:
        """If it `counts`, its next choice may need a new entry. This can change its address."""
        self._most_entries = min(self._most_entries + 1, self._vocab)
        if HEADER + self._most_entries * ENTRY_FIELDS > len(self._memory):
            self._memory = self._memory.repeat(2)
            self.address = self._memory.data_ptr()
