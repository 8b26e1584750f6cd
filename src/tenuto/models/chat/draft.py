"""A reply in the making: logits in, pieces of text out."""

from math import isfinite

from tenuto.errors import TenutoError
from tenuto.identity import digest
from tenuto.kernels.batch import Logits
from tenuto.models.chat.grammar import Constraint
from tenuto.models.chat.messages import tool_call
from tenuto.models.chat.options import Options
from tenuto.models.chat.sampling import Sampler, likeliest
from tenuto.models.chat.text import TextStream
from tenuto.models.chat.tokenizer import PLAIN_STOP, ChatTokenizer
from tenuto.models.chat.tools import CallReader
from tenuto.ops.reply import Piece, Reply, Scored, Usage


class Draft:
    """Appends each token to `tokens`, which begins as the prompt, until there are `limit` more."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        options: Options,
        tokens: list[int],
        limit: int,
        constraint: Constraint | None,
        reader: CallReader | None,
    ) -> None:
        self._options, self._tokens, self._limit = options, tokens, limit
        self._constraint, self._reader = constraint, reader
        self._end_tokens = set() if options.ignore_eos else tokenizer.end_tokens
        self._prompt_tokens = len(tokens)
        self._sampler = Sampler(options, tokens)
        ends_turn = (PLAIN_STOP,) if tokenizer.is_plain and not options.ignore_eos else ()
        self._text = TextStream(tokenizer.decode, options.stop + ends_turn)
        self._logprobs: list[float] = []
        self._likeliest: list[list[tuple[int, float]]] = []
        self._pieces: list[str] = []
        self._ends = [0]
        """How many tokens there were after each number of pieces."""
        self._stopped = False
        self.finished = False

    def extend(self, logits: Logits) -> str | None:
        """Choose the next token, and give the text that it makes safe to show."""
        if not isfinite(logits.log_total):
            raise TenutoError(
                "the model's scores are not finite; check its weights, its adapter and kv_dtype, "
                "or rewind the session"
            )
        constraint, reader = self._constraint, self._reader
        token = self._sampler.pick(logits, constraint.allowed() if constraint else None)
        self._tokens.append(token)
        self._logprobs.append(float(logits.values[token]) - logits.log_total)
        if self._options.top_logprobs is not None:
            self._likeliest.append(likeliest(logits, self._options.top_logprobs))

        at_end = token in self._end_tokens
        text = "" if at_end else self._text.push(token)
        at_end = at_end or bool(constraint and constraint.accept(token))
        self.finished = at_end or self._text.hit_stop or len(self._logprobs) == self._limit
        if self.finished:
            text += self._text.flush()
            self._stopped = at_end or self._text.hit_stop
        if reader:
            text = reader.push(text) + (reader.flush() if self.finished else "")
        return self._add_piece(text) if text else None

    def reply(self, heard: int, prompt_tokens: int, cached_tokens: int) -> Reply:
        """What was said, if the reader took `heard` pieces."""
        whole = self.finished and heard == len(self._pieces)
        kept = len(self._logprobs) if whole else self._ends[heard]
        found = self._reader.calls if whole and self._reader else []
        calls = [
            # Made from the conversation, so that equal turns give equal replies.
            tool_call(f"call_{digest((self._tokens, index)).hex()[:24]}", name, arguments)
            for index, (name, arguments) in enumerate(found)
            if index == 0 or self._options.parallel_tool_calls
        ]
        ran_out = whole and not self._stopped
        return Reply(
            text="".join(self._pieces[:heard]),
            token_ids=self._tokens[self._prompt_tokens : self._prompt_tokens + kept],
            logprobs=self._logprobs[:kept],
            finish_reason="length" if ran_out else "tool_calls" if calls else "stop",
            usage=Usage(prompt_tokens, cached_tokens, kept),
            tool_calls=calls,
            top_logprobs=self._likeliest[:kept],
        )

    def _add_piece(self, text: str) -> str:
        start = self._ends[-1]
        self._pieces.append(text)
        self._ends.append(len(self._logprobs))
        if self._options.top_logprobs is None:
            return text
        piece, new = Piece(text), self._tokens[self._prompt_tokens + start :]
        piece.tokens = list(map(Scored, new, self._logprobs[start:], self._likeliest[start:]))
        return piece
