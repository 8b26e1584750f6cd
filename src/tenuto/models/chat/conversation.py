"""A chat's truth is its messages: each turn renders them and computes what its cache lacks."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.memory.prefix import common_prefix
from tenuto.models.chat.draft import Draft
from tenuto.models.chat.grammar import Grammars
from tenuto.models.chat.messages import Message, parse_messages, parse_text
from tenuto.models.chat.options import Options
from tenuto.models.chat.receipts import KEPT_RECEIPTS, Receipt, stored_reply
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.tools import CallReader, Tool, ToolTemplate, parse_tools
from tenuto.ops.model import Heard, Model, Turn, refuse_unknown, verb
from tenuto.ops.reply import Reply
from tenuto.state import FixedState, LatentBuffer, PagePool, State
from tenuto.state.base import StateObject

# Only for estimating a turn's memory before it is tokenised and its reply is known.
CHARACTERS_PER_TOKEN = 3
TYPICAL_REPLY_TOKENS = 256


class ChatState(State):
    messages: LatentBuffer
    tokens: FixedState
    """The tokens that the cache was computed from, and perhaps some more."""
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


class Prompt(NamedTuple):
    """What a turn wants logits for."""

    tokens: list[int]
    """The turn appends each token that it chooses to this very list."""
    reusable: int
    """The cache is right for this many of them at most. It may hold fewer, and wrong ones after."""
    salt: str
    """Only turns with an equal salt may share prefixes. It covers the adapter."""
    adapter: Any = None
    """The `weights` that the adapter registry gave."""


class Scoring(Protocol):
    """A `Work` that gives the `Logits` after a prompt's tokens, each time that it is yielded."""

    computed: int
    """How many tokens it has run, as against found in the session or the cache."""


class Conversation(Model):
    """The whole of a chat but the computing of logits, which the abstract methods leave open."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        identity: Mapping[str, str],
        *,
        max_context: int,
        vocab_size: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_context = max_context
        self.vocab_size = vocab_size
        self.template = ToolTemplate(tokenizer)
        self.grammars = Grammars(tokenizer, self.template, vocab_size)
        self._identity = {**identity, "tokenizer": tokenizer.identity}

    @abstractmethod
    def cache_objects(self, pool: PagePool) -> dict[str, StateObject]:
        """The state objects that hold what was computed from the tokens."""

    @abstractmethod
    def check_cache(self, state: Any) -> None:
        """As `check_state`, for those objects."""

    @abstractmethod
    def cache_bytes(self, tokens: int) -> int:
        """About how much those objects grow by for this many more tokens."""

    @abstractmethod
    def score(self, state: Any, prompt: Prompt) -> Scoring:
        """The work that brings the cache up to the prompt."""

    @property
    def identity(self) -> Mapping[str, str]:
        return self._identity

    def objects(self, pool: PagePool) -> dict[str, StateObject]:
        """A model that wraps this one declares these beside its own."""
        return {
            "messages": LatentBuffer(),
            **self.cache_objects(pool),
            "tokens": FixedState(np.zeros(0, np.int32)),
            "tools": FixedState(),
            "receipts": LatentBuffer(KEPT_RECEIPTS),
            "note": FixedState(),
        }

    def new_state(self, pool: PagePool) -> ChatState:
        return ChatState(keep_turns=0, **self.objects(pool))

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
        if not isinstance(tokens, np.ndarray) or tokens.ndim != 1:
            raise ValueError("its tokens are not an array")
        self.check_cache(state)
        for _, _, reply in state.receipts.view():
            stored_reply(reply)

    def prepare(self, content: Any, /, **options: Any) -> Request:
        given = options.pop("messages", None)
        messages = [] if given is None else parse_messages(given)
        if content is not None:
            messages.append({"role": "user", "content": parse_text(content, "the message")})
        parsed = Options.parse(options, self.vocab_size)
        request = Request(messages, parsed, Receipt.of(messages, parsed))
        self._refuse_if_hopeless(request.characters)
        if len(messages) > self.max_context:
            raise self._overflow(f"{len(messages)} messages")
        # The turn then finds its grammar compiled, and does not hold up its batch.
        self.grammars.constraint(parsed, [] if parsed.tools is None else parsed.offered_tools([]))
        return request

    def turn_bytes(self, request: Request, /) -> int:
        reply = min(request.options.max_tokens or TYPICAL_REPLY_TOKENS, TYPICAL_REPLY_TOKENS)
        tokens = min(request.characters // CHARACTERS_PER_TOKEN + reply, self.max_context)
        return self.cache_bytes(tokens)

    def turn(self, state: ChatState, request: Request, /) -> Turn[Reply]:
        options, receipt = request.options, request.receipt
        if receipt and (reply := receipt.find(state.receipts)):
            yield reply.text or None
            return reply

        tools = options.offered_tools(state.tools.view() or [])
        tokens = self._prompt([*state.messages.view(), *request.messages], tools, options)
        prompt_tokens = len(tokens)
        reusable = common_prefix(state.tokens.view().tolist(), tokens)
        forward = self.score(state, Prompt(tokens, reusable, options.cache_salt))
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
        room = self.max_context - len(tokens)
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
        if len(tokens) >= self.max_context:
            raise self._overflow(f"{len(tokens)} tokens")
        return tokens

    def _refuse_if_hopeless(self, characters: int) -> None:
        """Saves tokenising a huge text only to find it too long."""
        if characters > self.max_context * self.tokenizer.longest_token:
            raise self._overflow(f"over {characters // self.tokenizer.longest_token} tokens")

    def _overflow(self, size: str) -> ContextOverflow:
        return ContextOverflow(
            f"the prompt has {size}, but the model's context of {self.max_context} "
            "must hold the reply too; shorten the message, rewind, or start a new session"
        )
