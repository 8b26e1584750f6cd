"""Finds the frames that a question is about, with no model but the chat's own.

A frame's key is the bag of words with which the model would name it, weighted by their logits.
A question's is its own words, weighted by how far some frame stands out for each.
"""

import re
import zlib
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenuto.kernels.runner import Decoder
from tenuto.kernels.sampling import SamplingParams
from tenuto.memory.prefix import common_prefix
from tenuto.models.text.cache.paged import PagedCache
from tenuto.models.text.forward import Embed, TokenSequence
from tenuto.models.text.generate import Generate
from tenuto.models.video.tokenizer import VideoTokenizer
from tenuto.ops.model import Turn
from tenuto.state import PagedKV, PagePool, RetrievalStore, State

Key = NDArray[np.float32]

PROBES = (
    ("What is in the image? One word.", ""),
    ("What is the main object?", " The main object is the"),
)
"""Questions, and how their answers begin."""
WORDS_IN_KEY = 256
KEY_LENGTH = 4096
LEAST_LEAD = 1.5
"""In logits. If no frame stands out this far for any word, the question is about none."""
MOST_RECALLED = 2
NEARLY_BEST = 0.9
# Only the end of a long message is taken to be its question.
QUESTION_CHARACTERS = 1000

_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


class Recall:
    def __init__(self, decoder: Decoder, tokenizer: VideoTokenizer) -> None:
        self._decoder, self._tokenizer = decoder, tokenizer

    def key(self, pool: PagePool, id: str, embed: Embed) -> Turn[Key]:
        """From the frame alone, in pages that are gone afterwards."""
        cache = PagedCache(self._decoder, State(kv=PagedKV(pool)))
        before, logits = array("q"), []
        for question, lead in PROBES:
            parts = [{"type": "image", "id": id}, {"type": "text", "text": question}]
            text = self._tokenizer.render([{"role": "user", "content": parts}]) + lead
            tokens = array("q", self._tokenizer.encode(text))
            shared = common_prefix(before, tokens)
            sequence = TokenSequence(self._decoder, cache, tokens, shared, salt=None, embed=embed)
            yield (answer := Generate(sequence, _ONE_TOKEN, keeps_rows=True))
            logits.append(answer.outputs[0].logits)
            before = tokens
        cache.release()
        scores = np.array(logits).mean(axis=0)
        best = np.argsort(-scores, kind="stable")[:WORDS_IN_KEY]
        key = np.zeros(KEY_LENGTH, np.float32)
        np.maximum.at(key, list(map(self._slot, best.tolist())), scores[best] - scores[best[-1]])
        return key

    def search(self, frames: RetrievalStore, question: str) -> list[Any]:
        """The values of the few frames that match, best first."""
        words = set(re.findall(r"\w+", question[-QUESTION_CHARACTERS:].lower()))
        if not (words and (keys := [key for key, _ in frames.view()])):
            return []
        spellings = [f" {spelt}" for word in words for spelt in (word, word.capitalize())]
        slots = [self._slot(self._tokenizer.encode(spelt)[0]) for spelt in spellings]
        weights, query = np.array(keys)[:, slots], np.zeros(KEY_LENGTH, np.float32)
        query[slots] = weights.max(0) - np.quantile(weights, 0.25, axis=0)
        if query.max() < LEAST_LEAD:
            return []
        matches = frames.search(query**2, MOST_RECALLED)
        return [each.value for each in matches if each.score >= NEARLY_BEST * matches[0].score]

    def _slot(self, token: int) -> int:
        return zlib.crc32(self._tokenizer.decode([token]).strip().lower().encode()) % KEY_LENGTH
