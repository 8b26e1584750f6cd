"""A chat's truth is its messages: each turn renders them and computes what its KV lacks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.kernels.batch import Decoder
from tenuto.memory.prefix import common_prefix
from tenuto.memory.sequence import pages_for
from tenuto.models.chat.draft import Draft
from tenuto.models.chat.grammar import Grammars
from tenuto.models.chat.messages import Message, parse_messages, parse_text
from tenuto.models.chat.options import Options
from tenuto.models.chat.receipts import KEPT_RECEIPTS, Receipt, stored_reply
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.tools import CallReader, Tool, ToolTemplate, parse_tools
from tenuto.ops.forward import Forward
from tenuto.ops.model import Heard, Model, Turn, refuse_unknown, verb
from tenuto.ops.reply import Reply
from tenuto.state import FixedState, LatentBuffer, PagedKV, PagePool, State

# Only for estimating a turn's memory before it is tokenised and its reply is known.
CHARACTERS_PER_TOKEN = 3
TYPICAL_REPLY_TOKENS = 256


class ChatState(State):
    messages: LatentBuffer
    kv: PagedKV
    tokens: FixedState
    """The tokens that the rows of `kv` were computed from, and perhaps some more."""
    tools: FixedState
    receipts: LatentBuffer
    note: FixedState


class Request(NamedTuple):
    messages: list[Message]
    options: Options
    receipt: Receipt | None

    @property
    def characters(self) -> int:
        return sum(len(message["content"]) for message in self.messages)


class ChatModel(Model):
    def __init__(
        self, decoder: Decoder, tokenizer: ChatTokenizer, identity: Mapping[str, str]
    ) -> None:
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.template = ToolTemplate(tokenizer)
        self.grammars = Grammars(tokenizer, self.template, decoder.vocab_size)
        self.cache_groups = decoder.cache_groups
        self.arithmetic = decoder.arithmetic
        self._identity = {**identity, "tokenizer": tokenizer.identity}

    @property
    def identity(self) -> Mapping[str, str]:
        return self._identity

    def new_state(self, pool: PagePool) -> ChatState:
        return ChatState(
            messages=LatentBuffer(),
            kv=PagedKV(pool, self.decoder.max_context),
            tokens=FixedState(np.zeros(0, np.int32)),
            tools=FixedState(),
            receipts=LatentBuffer(KEPT_RECEIPTS),
            note=FixedState(),
        )

    def start(self, state: ChatState, /, **settings: Any) -> None:
        refuse_unknown("session setting", settings, ("system", "messages", "tools"))
        if "system" in settings:
            system = parse_text(settings["system"], "system")
            state.messages.append({"role": "system", "content": system})
        state.messages.extend(parse_messages(settings.get("messages", [])))
        if tools := parse_tools(settings.get("tools", [])):
            self.grammars.constraint(Options(), tools)
            state.tools.commit(tools)

    def check_state(self, state: ChatState, /) -> None:
        messages, tools = list(state.messages.view()), state.tools.view() or []
        if parse_messages(messages) != messages or parse_tools(tools) != tools:
            raise ValueError("its messages or tools are not in their stored form")
        tokens = state.tokens.view()
        if not isinstance(tokens, np.ndarray) or tokens.ndim != 1 or state.kv.sequence.start:
            raise ValueError("its tokens do not describe its attention state")
        for _, _, reply in state.receipts.view():
            stored_reply(reply)

    def prepare(self, content: Any, /, **options: Any) -> Request:
        given = options.pop("messages", None)
        messages = [] if given is None else parse_messages(given)
        if content is not None:
            messages.append({"role": "user", "content": parse_text(content, "the message")})
        parsed = Options.parse(options, self.decoder.vocab_size)
        request = Request(messages, parsed, Receipt.of(messages, parsed))
        self._refuse_if_hopeless(request.characters)
        if len(messages) > self.decoder.max_context:
            raise self._overflow(f"{len(messages)} messages")
        # The turn then finds its grammar compiled, and does not hold up its batch.
        self.grammars.constraint(parsed, [] if parsed.tools is None else parsed.offered_tools([]))
        return request

    def turn_bytes(self, request: Request, /) -> int:
        reply = min(request.options.max_tokens or TYPICAL_REPLY_TOKENS, TYPICAL_REPLY_TOKENS)
        tokens = min(request.characters // CHARACTERS_PER_TOKEN + reply, self.decoder.max_context)
        return (pages_for(tokens) + 1) * sum(group.page_bytes for group in self.cache_groups)

    def turn(self, state: ChatState, request: Request, /) -> Turn[Reply]:
        options, receipt = request.options, request.receipt
        if receipt and (reply := receipt.find(state.receipts)):
            yield reply.text or None
            return reply

        tools = options.offered_tools(state.tools.view() or [])
        tokens = self._prompt([*state.messages.view(), *request.messages], tools, options)
        prompt_tokens = len(tokens)
        reusable = common_prefix(state.tokens.view().tolist(), tokens)
        forward = Forward(self.decoder, state.kv, tokens, reusable, options.cache_salt)
        draft = self._draft(tokens, tools, options)

        logits = yield forward
        cached_tokens = max(prompt_tokens - forward.computed, 0)
        while (yield draft.extend(logits)) and not draft.finished:
            logits = yield forward
        reply = draft.reply((yield Heard()), cached_tokens)

        calls = {"tool_calls": reply.tool_calls} if reply.tool_calls else {}
        said = {"role": "assistant", "content": reply.text, **calls}
        state.messages.extend([*request.messages, said])
        state.tokens.commit(np.array(tokens, np.int32))
        if receipt:
            receipt.keep(state.receipts, reply)
        return reply

    @verb
    def annotate(self, state: ChatState, note: Any, /) -> None:
        """Keep data with the session that the model never sees. `view("note")` reads it."""
        state.note.commit(note)

    def _draft(self, tokens: list[int], tools: list[Tool], options: Options) -> Draft:
        room = self.decoder.max_context - len(tokens)
        limit = min(room, options.max_tokens or room)
        constraint = self.grammars.constraint(options, tools)
        reader = CallReader(self.template.syntax, tools) if tools else None
        return Draft(self.tokenizer, options, tokens, limit, constraint, reader)

    def _prompt(self, messages: list[Message], tools: list[Tool], options: Options) -> list[int]:
        if not messages:
            raise InvalidInput("there is nothing to answer; send text, or messages=")
        if options.instructions:
            messages = [{"role": "system", "content": options.instructions}, *messages]
        text = self.template.render(messages, tools)
        self._refuse_if_hopeless(len(text))
        tokens = self.tokenizer.encode(text)
        if not tokens:
            raise InvalidInput("the chat template makes an empty prompt of these messages")
        if len(tokens) >= self.decoder.max_context:
            raise self._overflow(f"{len(tokens)} tokens")
        return tokens

    def _refuse_if_hopeless(self, characters: int) -> None:
        """Saves tokenising a huge text only to find it too long."""
        if characters > self.decoder.max_context * self.tokenizer.longest_token:
            raise self._overflow(f"over {characters // self.tokenizer.longest_token} tokens")

    def _overflow(self, size: str) -> ContextOverflow:
        return ContextOverflow(
            f"the prompt has {size}, but the model's context of {self.decoder.max_context} "
            "must hold the reply too; shorten the message, rewind, or start a new session"
        )
