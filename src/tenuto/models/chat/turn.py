"""A chat's truth is its messages: each turn renders them and computes what its cache lacks."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tenuto.errors import Conflict, ContextOverflow, InvalidInput
from tenuto.memory.prefix import common_prefix
from tenuto.models.chat.dialects.description import Stage
from tenuto.models.chat.dialects.parser import ReplyParser
from tenuto.models.chat.messages import Message, opening
from tenuto.models.chat.prompts import Encoded, Prompter
from tenuto.models.chat.reply import Audience
from tenuto.models.chat.request import Request
from tenuto.models.chat.state import ChatState, Context
from tenuto.models.chat.template import is_mid_thought
from tenuto.models.chat.token_turn import TokenTurn, beside_steps
from tenuto.models.chat.transcript import Transcript
from tenuto.models.chat.truncation import truncate
from tenuto.models.chat.window import Cut, from_cut, shorten
from tenuto.models.text.forward import Forward, TokenSequence
from tenuto.ops.model import Turn
from tenuto.ops.reply import Reply, Usage
from tenuto.ops.work import BackgroundJob

if TYPE_CHECKING:
    from tenuto.models.chat.model import ChatModel

OPENING_MESSAGES = 8
"""How many to look through for the system messages that a chat begins with."""
INLINE_MESSAGES = 200
"""More than this are copied into the state beside the steps."""


class ChatTurn(TokenTurn):
    def __init__(self, model: ChatModel, state: ChatState, request: Request) -> None:
        super().__init__(model, state, request)
        self.transcript = Transcript(state.messages.handles()).plus(request.messages)
        self._encoded = Encoded.read(self.held, state.tokens.note)
        self._template = self._grammars.template
        self._prompter = prompter = model.prompter(self._template, state, self.options, self.tools)
        self._settings_size = len(str((prompter.system, prompter.tools, prompter.variables)))
        self._cut: Cut | None = None
        """Where a truncated prompt goes on after its system messages."""

    def prompt(self) -> Turn[array[int]]:
        if self.request.raw and not isinstance(self.request.raw, str):
            raise InvalidInput("token ids are for a raw session; open one with raw=True")
        yield from self._refuse_if_hopeless()
        yield from self.model.media.encode(self)
        prompter = self._prompter
        if self.options.continue_final_message:
            self.transcript = self.transcript.with_last(self._unfinished())
            prompter = prompter._replace(unfinished=True)
        self._encoded = yield from self._within_limit(
            (yield from self.model.media.show(self)), prompter
        )
        yield from self._mark_opening()
        return self._encoded.tokens

    def reply(self, audience: Audience) -> Turn[Reply]:
        options = self.options
        if options.max_tokens == 0:
            raise InvalidInput("max_tokens must be from 1 up in a chat; to only add, use append")
        sequence = self._sequence((yield from self.prompt()))
        begun = self.transcript.last if options.continue_final_message else None
        parser, ends = self._parser(sequence.tokens, begun), self._template.ending.tokens
        message = begun or {"role": "assistant", "content": ""}
        work, reply = yield from self._generate(
            sequence, audience, parser, ends, message["content"]
        )
        message = _with_reply(message, reply) | ({"label": options.label} if options.label else {})
        if begun:
            self.transcript = self.transcript.with_last(message)
        else:
            self.transcript = self.transcript.plus([message])
        return replace(reply, dropped_tokens=(yield from self._finish_turn(sequence, work)))

    def append(self) -> Turn[Usage]:
        """Computes what any next prompt will begin with, so the last message stays open."""
        yield from self._refuse_if_hopeless()
        yield from self.model.media.encode(self)
        self._encoded = yield from self.encode(self.transcript)
        prompt = self._encoded.tokens
        self._require_room(len(prompt) + 1)
        yield from self._mark_opening()
        coming = (yield from self.encode(self.transcript.continued())).tokens
        sequence = self._sequence(prompt[: common_prefix(prompt, coming)])
        yield (work := Forward(sequence))
        tokens = self.context.forgotten + len(sequence.tokens)
        yield from self._finish_turn(sequence, work)
        return Usage(tokens, max(tokens - work.computed, 0), 0)

    def edit(self) -> Turn[None]:
        """Leaves the cache alone: the next prompt keeps of it what still agrees."""
        old, stored = self.request.replaced, self.state.messages.handles()
        kept = max(len(stored) - len(old), 0)
        ending = Transcript(stored[kept:])
        if (yield from beside_steps(ending.read, ending.size())) != old:
            raise Conflict("the chat does not end with the messages to replace; read them again")
        self.transcript = Transcript(stored[:kept], self.request.messages)
        yield from self.model.media.encode(self)
        yield from self._commit_messages()
        if old:  # Its anchors and gaps take it that messages are only added.
            self._commit_tokens(Encoded(self.held))

    def encode(self, transcript: Transcript, prompter: Prompter | None = None) -> Turn[Encoded]:
        prompter, before, extra = prompter or self._prompter, self._encoded, self._settings_size
        if not (transcript.length or prompter.system):
            raise InvalidInput("there is nothing to answer; send text, or messages=")
        extend = partial(prompter.extend, before, transcript)
        size = extra + transcript.size(before.gaps.end)
        encoded = (yield from beside_steps(extend, size)) if before.anchors else None
        if encoded is None:
            whole = partial(prompter.encode, transcript)
            encoded = yield from beside_steps(whole, extra + transcript.size())
        self.model.require_known(encoded.tokens)
        return encoded

    def _within_limit(self, transcript: Transcript, prompter: Prompter) -> Turn[Encoded]:
        if self.window or not self.options.truncate_to:
            return (yield from self.encode(transcript, prompter))
        limit = min(self.options.truncate_to, self.model.max_context - 1)
        with suppress(ContextOverflow):
            whole = yield from self.encode(transcript, prompter)
            if len(whole.tokens) <= limit:
                return whole
        cutting = partial(truncate, transcript, lambda each: prompter.encode(each).tokens, limit)
        self._cut, tokens = yield BackgroundJob(cutting)
        self.model.require_known(tokens)
        return Encoded(tokens)

    def _mark_opening(self) -> Turn[None]:
        """What comes before a first question is the same in other chats with these settings."""
        if not (self.held or self._cache.is_cut_anywhere):
            system = opening(self.transcript.read(0, OPENING_MESSAGES))
            other = yield from self.encode(
                Transcript((), [*system, {"role": "user", "content": "~"}])
            )
            self._cache.branches.add(common_prefix(other.tokens, self._encoded.tokens))

    def _unfinished(self) -> Message:
        last = self.transcript.last
        if not last or last["role"] != "assistant" or "tool_calls" in last:
            raise InvalidInput(
                "continue_final_message needs an assistant's text as the last message"
            )
        return self._template.with_thought_apart(last)

    def _parser(self, prompt: Sequence[int], begun: Message | None) -> ReplyParser:
        template, stops = self._template, self.options.stop
        if not self.options.ignore_eos:
            stops += template.ending.texts_with_tools if self.tools else template.ending.texts
        if begun is None:
            return ReplyParser(template.marks, template.stage_after(prompt), self.tools, stops)
        stage = Stage.THOUGHT if is_mid_thought(begun) else Stage.ANSWER
        return ReplyParser(template.marks, stage, self.tools, stops, goes_on=True)

    def _refuse_if_hopeless(self) -> Turn[None]:
        if not (self.window or self.options.truncate_to):
            check = partial(self.model.refuse_if_hopeless, self.request.texts)
            yield from beside_steps(check, Transcript((), self.request.messages).size())

    def _finish_turn(self, sequence: TokenSequence, work: Forward) -> Turn[int]:
        """Commits, and gives how many tokens a window has left behind."""
        reach = self._cache.sequence.shortest_reach
        has_slid = sequence.skipped or (reach and len(work.tokens) > reach)
        if has_slid:
            dropped = yield from self._cut_ahead(sequence, work)
        else:
            work.close()
            dropped, self._encoded = 0, self._encoded._replace(tokens=work.tokens)
        yield from self._commit_messages()
        self._commit_tokens(self._encoded)
        return dropped

    def _commit_messages(self) -> Turn[None]:
        transcript, messages = self.transcript, self.state.messages
        if len(transcript.new) > INLINE_MESSAGES:
            transcript = yield BackgroundJob(partial(transcript.copied_in, messages.budget))
        transcript.commit(messages)
        self.model.media.prune(self.state, transcript)

    def _cut_ahead(self, sequence: TokenSequence, work: Forward) -> Turn[int]:
        """The next prompt differs from these tokens somewhere, if only in how a reply is spelt.

        By then a window may have freed what a cut at that place needs, so the cut is made now.
        """
        following = self.transcript.continued()
        if self._cut:
            following = Transcript((), from_cut(following.read(), *self._cut))
        coming = yield from self.encode(following)
        agreed = common_prefix(work.tokens, coming.tokens)
        if sequence.skipped and agreed < sequence.reusable:
            # The template has rewritten what cannot be computed again, so the stream starts anew.
            agreed, self.context = 0, self.context._replace(skipped=0)
        end = self.context.skipped + agreed
        work.close(end)
        self._encoded = self._encoded._replace(tokens=coming.tokens[:agreed])
        if self.window is None:
            return 0
        # Messages go only once there are rows for all that comes after them.
        if self._cache.sequence.seen < end:
            yield (work := Forward(sequence._replace(tokens=self._encoded.tokens, reusable=agreed)))
            work.close(end)
        behind = self.window.start(end) - self.window.first
        if behind:
            yield from self._drop_messages(coming.tokens, self.window.start(end))
        return self.context.forgotten - self.context.skipped + behind

    def _drop_messages(self, coming: array[int], first_visible: int) -> Turn[None]:
        def encode(transcript: Transcript) -> Sequence[int]:
            return self._prompter.encode(transcript.continued()).tokens

        adapter, skipped, forgotten = self.context
        drop = partial(
            shorten, self.transcript, encode, coming, skipped + len(coming) - first_visible
        )
        self.transcript, kept = yield from beside_steps(drop, self.transcript.size())
        gone = len(coming) - len(kept)
        self.context = Context(adapter, skipped + gone, forgotten + gone)
        self._encoded = Encoded(array("q", kept[: len(self._encoded.tokens) - gone]))


def _with_reply(begun: Message, reply: Reply) -> Message:
    message = begun | {"content": begun["content"] + reply.text}
    if thought := message.pop("reasoning_content", "") + reply.reasoning:
        message["reasoning_content"] = thought
    if reply.tool_calls:
        message["tool_calls"] = reply.tool_calls
    return message
