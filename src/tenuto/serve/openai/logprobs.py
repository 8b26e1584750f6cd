"""Logprobs in OpenAI's shape, which spells out each token."""

import asyncio
import codecs
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

from tenuto.ops.reply import Reply, Scored


class LogprobWriter:
    def __init__(self, bytes_of: Callable[[list[int]], bytes]) -> None:
        self._bytes_of = bytes_of

    def of_tokens(self, tokens: Iterable[Scored]) -> list[dict[str, Any]]:
        return [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in top]}
            for token, logprob, top in tokens
        ]

    async def of_reply(self, reply: Reply, start: int = 0) -> list[dict[str, Any]]:
        tokens = map(Scored, reply.token_ids, reply.logprobs, reply.top_logprobs)
        return await asyncio.to_thread(self.of_tokens, list(tokens)[start:])

    def in_columns(
        self, echoed: list[int], said: list[int], scores: Sequence[Scored | None], offset: int
    ) -> dict[str, Any]:
        """The shape of text completions. `offset` is where in the text what was `said` begins."""
        decoder, tokens = codecs.getincrementaldecoder("utf-8")("replace"), echoed + said
        lengths = [len(decoder.decode(self._bytes_of([token]))) for token in tokens]
        # A prompt's tokens may spell more than its text, such as BOS or a first space.
        starts = accumulate(lengths, initial=offset - sum(lengths[: len(echoed)]))
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [each and each.logprob for each in scores],
            "top_logprobs": [each and self._with_likeliest(each) for each in scores],
            "text_offset": [max(start, 0) for start in starts][:-1],
        }

    def _with_likeliest(self, scored: Scored) -> dict[str, float]:
        pairs = (*scored.likeliest, (scored.token, scored.logprob))
        return {self._name(token): logprob for token, logprob in pairs}

    def _name(self, token: int) -> str:
        """Parts of characters must differ, since they are keys."""
        return self._bytes_of([token]).decode(errors="backslashreplace")

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelt = self._bytes_of([token])
        return {"token": spelt.decode(errors="replace"), "logprob": logprob, "bytes": list(spelt)}
