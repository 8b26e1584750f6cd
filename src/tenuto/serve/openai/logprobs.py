"""Logprobs in OpenAI's shape, which spells out each token."""

import asyncio
from collections.abc import Callable, Iterable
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

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelt = self._bytes_of([token])
        return {"token": spelt.decode(errors="replace"), "logprob": logprob, "bytes": list(spelt)}
