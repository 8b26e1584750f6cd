"""What chats and raw sessions both do in a turn: generate or score after some tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Set
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tenuto.errors import InvalidInput
from tenuto.memory.prefix import common_prefix
from tenuto.models.chat.dialects.parser import ReplyParser
from tenuto.models.chat.prompts import Encoded
from tenuto.models.chat.reply import Audience, ReplyBuilder
from tenuto.models.chat.request import Request, overflow
from tenuto.models.chat.state import ChatState, Context
from tenuto.models.text.drafts import Drafter
from tenuto.models.text.forward import TokenSequence
from tenuto.models.text.generate import Generate
from tenuto.models.text.score import Score
from tenuto.ops.model import Turn
from tenuto.ops.reply import Reply, Scores
from tenuto.ops.work import BackgroundJob

if TYPE_CHECKING:
    from tenuto.models.chat.model import ChatModel

Result = TypeVar("Result")

INLINE_CHARACTERS = 2_000
"""Work on less text takes about a millisecond, so one step can afford it for hundreds of turns."""
CHARACTERS_PREDICTED = 6
"""For each token of the context, at most."""


def beside_steps(function: Callable[[], Result], characters: int) -> Turn[Result]:
    if characters < INLINE_CHARACTERS:
        return function()
    result: Result = yield BackgroundJob(function)
    return result


class TokenTurn(ABC):
    """What any turn does with tokens, once a subclass has made them of the request."""

    def __init__(self, model: ChatModel, state: ChatState, request: Request) -> None:
        self.model, self.state, self.request = model, state, request
        self.options = request.options
        self.window = model.context_policy.resume(state)
        self.context = Context.read(state.context)
        self.held = state.tokens.ids()
        self.tools = self.options.offered_tools(state.tools.view() or [])
        self._grammars = model.grammars_for(request.adapter)
        self._cache = model.cache(model.decoder, state)

    @abstractmethod
    def prompt(self) -> Turn[array[int]]: ...

    @abstractmethod
    def reply(self, audience: Audience) -> Turn[Reply]: ...

    def score(self) -> Turn[list[Scores]]:
        sequence, found = self._sequence((yield from self.prompt())), []
        if not sequence.tokens:
            raise InvalidInput("a first token has nothing to follow; send at least one, then score")
        longest = max(map(len, self.request.candidates), default=0)
        self._require_room(len(sequence.tokens) + longest)
        for candidate in self.request.candidates:
            if candidate:
                found.append((yield Score(sequence, candidate, self.options.top_logprobs or 0)))
                sequence = sequence._replace(reusable=len(sequence.tokens))
            else:
                found.append(Scores([], []))
        return found

    def _sequence(self, tokens: array[int]) -> TokenSequence:
        """Also brings `context` up to date."""
        model, state, before = self.model, self.state, self.context
        adapter = self.request.adapter
        key, weights = (adapter.key, adapter.weights) if adapter else ("", None)
        reusable = common_prefix(self.held, tokens) if key == before.adapter else 0
        # Rows behind a window cannot be computed again, so a prompt takes them all or none.
        if before.skipped and not len(self.held) == reusable < len(tokens):
            reusable = 0
        self.context = Context(key, before.skipped if reusable else 0, before.forgotten)
        salt = (self.options.cache_salt, key) if key else self.options.cache_salt
        embed, skipped = model.media.embedder(state), self.context.skipped
        return TokenSequence(
            model.decoder, self._cache, tokens, reusable, salt, weights, embed, skipped
        )

    def _generate(
        self,
        sequence: TokenSequence,
        audience: Audience,
        parser: ReplyParser,
        ends: Set[int],
        begun: str = "",
    ) -> Turn[tuple[Generate, Reply]]:
        model, options, prompt = self.model, self.options, sequence.tokens
        limit = model.max_context if options.max_tokens is None else options.max_tokens
        self._require_room(len(prompt) + min(limit, 1))
        if not self.window:
            limit = min(limit, model.max_context - len(prompt))
        constraint = None
        if self.tools or options.response_format is not None:
            constraint = yield BackgroundJob(
                partial(self._grammars.constraint, options, self.tools, parser.stage, begun)
            )
        params = options.over(model.tokenizer.sampling_defaults).sampling(limit, ends)
        drafter = (yield from self._drafter(prompt)) if model.speculates else None
        eager = parser.stops is not None
        generate = Generate(sequence, params, constraint, eager=eager, drafter=drafter)
        builder = ReplyBuilder(generate, options, parser)
        return generate, (yield from builder.run(audience, self.context.forgotten + len(prompt)))

    def _drafter(self, prompt: array[int]) -> Turn[Drafter]:
        model = self.model
        # It is only a hint, so what no reply could reach is left out.
        text = self.options.prediction[: CHARACTERS_PREDICTED * model.max_context]
        if not text:
            return Drafter(prompt, has_experts=model.has_experts)
        tokens = yield from beside_steps(partial(model.tokenizer.encode, text), len(text))
        known = [token if token < model.vocab_size else -1 for token in tokens]
        return Drafter(prompt, known, has_experts=model.has_experts)

    def _commit_tokens(self, encoded: Encoded) -> None:
        unchanged = common_prefix(self.held, encoded.tokens)
        self.state.tokens.write(encoded.tokens, unchanged, encoded.note)
        self.context.write(self.state.context)

    def _require_room(self, tokens: int) -> None:
        if tokens > self.model.max_context and not self.window:
            raise overflow(f"{tokens - 1} tokens", self.model.max_context)
