"""A reply in the making: tokens in, pieces of text out."""

from collections.abc import Sequence

from tenuto.identity import digest
from tenuto.models.chat.dialects.parser import ReplyParser
from tenuto.models.chat.messages import tool_call
from tenuto.models.chat.options import Options
from tenuto.models.text.detokenize import Detokenizer
from tenuto.models.text.generate import Generate
from tenuto.ops.model import SideEvent, Turn, WaitForReader
from tenuto.ops.reply import Piece, Reasoning, Reply, Scored, Usage
from tenuto.ops.work import Work


class Audience:
    """Whoever gets a reply as it comes. This one is the reader of the turn's stream."""

    def follow(self, work: Work) -> None:
        """This work waits whenever the audience yields work of its own."""

    def tell(self, piece: str | SideEvent | None) -> Turn[bool]:
        """Says whether to go on."""
        return bool((yield piece))

    def count_heard(self) -> Turn[int]:
        """Waits, and says how many pieces it took."""
        heard: int = yield WaitForReader()
        return heard


class ReplyBuilder:
    def __init__(self, generate: Generate, options: Options, parser: ReplyParser) -> None:
        self._generate, self._options, self._parser = generate, options, parser
        before = generate.tokens if parser.goes_on else ()
        self._detokenizer = Detokenizer(parser.marks.pieces, before)
        self._count = 0
        """How many tokens the reply has. The work may have run on past a stop string."""
        self._thought = ""
        """What is in no piece yet."""
        self._pieces: list[str | SideEvent] = []
        self._ends = [0]
        """How many tokens there were after each number of pieces."""
        self._scored = 0
        """How many tokens have gone out with pieces of text."""
        self._finished = False

    def run(self, audience: Audience, prompt_tokens: int) -> Turn[Reply]:
        audience.follow(self._generate)
        goes_on = True
        tokens: Sequence[int] = ()
        while goes_on and not self._finished:
            if not tokens:
                tokens = yield self._generate
            if len(tokens) > 1 and self._generate.eager:
                # One at a time, so that the pieces are the same however many tokens a step gave.
                text, tokens = self._extend(tokens[:1]), tokens[1:]
            else:
                text, tokens = self._extend(tokens), ()
            thought = self._add_thought() if self._thought else None
            piece = self._add_text(text) if text else None
            if thought:
                goes_on = yield from audience.tell(thought)
            if goes_on:
                goes_on = yield from audience.tell(piece)
        return self._reply((yield from audience.count_heard()), prompt_tokens)

    def _extend(self, tokens: Sequence[int]) -> str:
        """The text that these tokens make safe to show."""
        generate, parser, text = self._generate, self._parser, ""
        stop_tokens = generate.params.stop_token_ids
        for token in tokens:
            self._count += 1
            if token in stop_tokens:
                continue
            if parser.is_idle:
                text += self._detokenizer.push(token)
                continue
            text += self._parse(self._detokenizer.push(token))
            if parser.hit_stop:
                self._finished = True
                return text
        if generate.finished and self._count == len(generate.outputs):
            self._finished = True
            text += self._parse("", last=True)
        return parser.marks.unmark(text)

    def _parse(self, new: str, *, last: bool = False) -> str:
        heeds_stops = self._count > self._generate.params.min_tokens
        thought, text = self._parser.push(new, last=last, heeds_stops=heeds_stops)
        self._thought += thought
        return text

    def _add_thought(self) -> SideEvent:
        event, self._thought = SideEvent(Reasoning(self._thought)), ""
        self._pieces.append(event)
        self._ends.append(self._count)
        return event

    def _add_text(self, text: str) -> str:
        self._pieces.append(text)
        self._ends.append(self._count)
        if self._options.top_logprobs is None:
            return text
        piece = Piece(text)
        piece.tokens = [
            Scored(each.token_ids[0], each.logprobs[0], list(each.top_logprobs))
            for each in self._generate.outputs[self._scored : self._count]
        ]
        self._scored = self._count
        return piece

    def _reply(self, heard: int, prompt_tokens: int) -> Reply:
        """What was said, if the audience took `heard` pieces."""
        generate, options = self._generate, self._options
        whole = self._finished and heard == len(self._pieces)
        outputs = generate.outputs[: self._count if whole else self._ends[heard]]
        found = self._parser.calls if whole else []
        calls = [
            # Made from the conversation, so that equal turns give equal replies.
            tool_call(f"call_{digest((self._said(), index)).hex()[:24]}", name, arguments)
            for index, (name, arguments) in enumerate(found)
            if index == 0 or options.parallel_tool_calls
        ]
        ran_out = whole and not (generate.stopped or self._parser.hit_stop)
        ranked = () if options.top_logprobs is None else outputs
        pieces = self._pieces[:heard]
        return Reply(
            text="".join([each for each in pieces if isinstance(each, str)]),
            reasoning="".join([each.event.text for each in pieces if isinstance(each, SideEvent)]),
            token_ids=[each.token_ids[0] for each in outputs],
            logprobs=[each.logprobs[0] for each in outputs],
            finish_reason="length" if ran_out else "tool_calls" if calls else "stop",
            usage=Usage(
                prompt_tokens, max(prompt_tokens - generate.prompt_computed, 0), len(outputs)
            ),
            tool_calls=calls,
            top_logprobs=[list(each.top_logprobs) for each in ranked],
            accepted_drafts=generate.accepted_drafts,
            rejected_drafts=generate.rejected_drafts,
        )

    def _said(self) -> bytes:
        tokens, unread = self._generate.tokens, len(self._generate.outputs) - self._count
        return tokens[: len(tokens) - unread].tobytes()
