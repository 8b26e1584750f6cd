"""A reply in the making: tokens in, pieces of text out."""

from collections.abc import Sequence

from tenuto.identity import digest
from tenuto.models.chat.messages import tool_call
from tenuto.models.chat.options import Options
from tenuto.models.chat.tools import CallReader
from tenuto.models.text.detokenize import TextStream
from tenuto.models.text.generate import Generate
from tenuto.ops.model import Turn, WaitForReader
from tenuto.ops.reply import Piece, Reply, Scored, Usage
from tenuto.ops.work import Work


class Audience:
    """Whoever gets a reply as it comes. This one is the reader of the turn's stream."""

    def follow(self, work: Work) -> None:
        """This work waits whenever the audience yields work of its own."""

    def tell(self, piece: str | None) -> Turn[bool]:
        """Says whether to go on."""
        return bool((yield piece))

    def count_heard(self) -> Turn[int]:
        """Waits, and says how many pieces it took."""
        heard: int = yield WaitForReader()
        return heard


class ReplyBuilder:
    def __init__(
        self, generate: Generate, options: Options, text: TextStream, reader: CallReader | None
    ) -> None:
        self._generate, self._options = generate, options
        self._text, self._reader = text, reader
        self._count = 0
        """How many tokens the reply has. The work may have run on past a stop string."""
        self._pieces: list[str] = []
        self._ends = [0]
        """How many tokens there were after each number of pieces."""
        self._finished = False

    def run(self, audience: Audience, prompt_tokens: int) -> Turn[Reply]:
        audience.follow(self._generate)
        goes_on = True
        while goes_on and not self._finished:
            goes_on = yield from audience.tell(self._extend((yield self._generate)))
        return self._reply((yield from audience.count_heard()), prompt_tokens)

    def _extend(self, tokens: Sequence[int]) -> str | None:
        """The text that these tokens make safe to show."""
        generate, stream, text = self._generate, self._text, ""
        min_tokens, stop_tokens = generate.params.min_tokens, generate.params.stop_token_ids
        for token in tokens:
            self._count += 1
            stream.heeds_stops = self._count > min_tokens
            if token not in stop_tokens:
                text += stream.push(token)
            if stream.hit_stop:
                break
        if stream.hit_stop or generate.finished:
            self._finished = True
            text += stream.flush()
        if self._reader:
            text = self._reader.push(text) + (self._reader.flush() if self._finished else "")
        return self._add_piece(text) if text else None

    def _add_piece(self, text: str) -> str:
        self._pieces.append(text)
        self._ends.append(self._count)
        if self._options.top_logprobs is None:
            return text
        piece = Piece(text)
        piece.tokens = [
            Scored(each.token_ids[0], each.logprobs[0], list(each.top_logprobs))
            for each in self._generate.outputs[self._ends[-2] : self._count]
        ]
        return piece

    def _reply(self, heard: int, prompt_tokens: int) -> Reply:
        """What was said, if the audience took `heard` pieces."""
        generate, options = self._generate, self._options
        whole = self._finished and heard == len(self._pieces)
        outputs = generate.outputs[: self._count if whole else self._ends[heard]]
        found = self._reader.calls if whole and self._reader else []
        calls = [
            # Made from the conversation, so that equal turns give equal replies.
            tool_call(f"call_{digest((self._said(), index)).hex()[:24]}", name, arguments)
            for index, (name, arguments) in enumerate(found)
            if index == 0 or options.parallel_tool_calls
        ]
        ran_out = whole and not (generate.stopped or self._text.hit_stop)
        ranked = () if options.top_logprobs is None else outputs
        return Reply(
            text="".join(self._pieces[:heard]),
            token_ids=[each.token_ids[0] for each in outputs],
            logprobs=[each.logprobs[0] for each in outputs],
            finish_reason="length" if ran_out else "tool_calls" if calls else "stop",
            usage=Usage(
                prompt_tokens, max(prompt_tokens - generate.prompt_computed, 0), len(outputs)
            ),
            tool_calls=calls,
            top_logprobs=[list(each.top_logprobs) for each in ranked],
        )

    def _said(self) -> bytes:
        tokens, unread = self._generate.tokens, len(self._generate.outputs) - self._count
        return tokens[: len(tokens) - unread].tobytes()
