"""A chat's truth is its messages: each turn renders them and computes what its cache lacks."""

import os
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.memory.prefix import common_prefix
from tenuto.memory.window import Window
from tenuto.models.adapters import Adapters, Applied
from tenuto.models.chat.context import Context, Prompt, Scoring
from tenuto.models.chat.draft import Draft
from tenuto.models.chat.grammar import Grammars
from tenuto.models.chat.messages import (
    Message,
    ReadMedia,
    parse_content,
    parse_messages,
    parse_text,
    parts_of,
    refuse_media,
)
from tenuto.models.chat.options import Options
from tenuto.models.chat.receipts import KEPT_RECEIPTS, Receipt, stored_reply
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.tools import CallReader, ToolTemplate, parse_tools
from tenuto.models.chat.transcript import Transcript
from tenuto.ops.forward import WINDOW_MARGIN
from tenuto.ops.model import Model, Turn, WaitForReader, refuse_unknown, verb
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
    context: FixedState
    tools: FixedState
    adapter: FixedState
    """The options `adapter` and `adapter_scale`, for turns that name no other."""
    receipts: LatentBuffer
    note: FixedState


class Request(NamedTuple):
    messages: list[Message]
    options: Options
    receipt: Receipt | None = None
    adapter: Applied | None = None
    media: Any = None
    """What read the images that `messages` name."""

    @property
    def characters(self) -> int:
        return sum(len(part.get("text", "")) for m in self.messages for part in parts_of(m))


class Conversation(Model):
    """The whole of a chat but the computing of logits, which the abstract methods leave open."""

    settings: tuple[str, ...] = (
        "system",
        "messages",
        "tools",
        "adapter",
        "adapter_scale",
        "window",
    )

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        identity: Mapping[str, str],
        adapters: Adapters | None = None,
        *,
        max_context: int,
        vocab_size: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.adapters = adapters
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

    @property
    def sees(self) -> bool:
        return self.reader() is not refuse_media

    def objects(self, pool: PagePool) -> dict[str, StateObject]:
        """A model that wraps this one declares these beside its own."""
        return {
            "messages": LatentBuffer(),
            **self.cache_objects(pool),
            "tokens": FixedState(np.zeros(0, np.int32)),
            "context": FixedState(),
            "tools": FixedState(),
            "adapter": FixedState(),
            "receipts": LatentBuffer(KEPT_RECEIPTS),
            "note": FixedState(),
        }

    def new_state(self, pool: PagePool) -> ChatState:
        return ChatState(keep_turns=0, **self.objects(pool))

    def start(self, state: ChatState, /, **settings: Any) -> None:
        refuse_unknown("session setting", settings, self.settings)
        if isinstance(settings.get("system"), os.PathLike):
            raise InvalidInput("system must be text, not a path; give what the file holds")
        if "system" in settings:
            system = parse_text(settings["system"], "system")
            state.messages.append({"role": "system", "content": system})
        state.messages.extend(parse_messages(settings.get("messages", []), self.reader(state)))
        if tools := parse_tools(settings.get("tools", [])):
            self.grammars.constraint(Options(), tools)
            state.tools.commit(tools)
        if chosen := {name: settings[name] for name in settings if name.startswith("adapter")}:
            self._adapter(state, Options.parse(chosen, self.vocab_size))
            state.adapter.commit(chosen)
        if "window" in settings:
            self.open_window(state, settings["window"])

    def check_state(self, state: ChatState, /) -> None:
        messages, tools = list(state.messages.view()), state.tools.view() or []
        if parse_messages(messages, self.reader(state)) != messages or parse_tools(tools) != tools:
            raise ValueError("its messages or tools are not in their stored form")
        tokens = state.tokens.view()
        if not isinstance(tokens, np.ndarray) or tokens.ndim != 1:
            raise ValueError("its tokens are not an array")
        Options.parse(state.adapter.view() or {}, self.vocab_size)
        if Context.read(state.context).forgotten and not self.window(state):
            raise ValueError("it has dropped messages, but has no window")
        self.check_cache(state)
        for _, _, reply in state.receipts.view():
            stored_reply(reply)

    def prepare(self, content: Any, /, **options: Any) -> Request:
        given, read = options.pop("messages", None), self.reader()
        parsed = Options.parse(options, self.vocab_size)
        messages = [] if given is None else parse_messages(given, read)
        if content is not None:
            content = parse_content(content, "the message", read)
            messages.append({"role": "user", "content": content})
        adapter = self._adapter(None, parsed) if parsed.adapter else None
        request = Request(messages, parsed, Receipt.of(messages, parsed), adapter, read)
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

    def headroom_bytes(self, request: Request, settings: Mapping[str, Any], /) -> int:
        """A window's rows cannot be preempted, so its turn waits for the worst case.

        That is the window at the end of the prompt, and another at the end of the reply.
        """
        if type(window := settings.get("window")) is not int:
            return 0
        reply = min(request.options.max_tokens or window, window)
        return self.cache_bytes(window + WINDOW_MARGIN) + self.cache_bytes(reply)

    def turn(self, state: ChatState, request: Request, /) -> Turn[Reply]:
        options, receipt = request.options, request.receipt
        if receipt and (reply := receipt.find(state.receipts)):
            yield reply.text or None
            return reply

        transcript = Transcript(state.messages, request.messages)
        shown = yield from self.show(state, request, transcript.messages)
        prompt = self.prompt(state, request, shown)
        forgotten = prompt.context.forgotten
        prompt_tokens = forgotten + len(prompt.tokens)
        scoring = self.score(state, prompt)
        draft = self._draft(state, prompt.tokens, options)

        logits = yield scoring
        cached_tokens = max(prompt_tokens - scoring.computed, 0)
        while (yield draft.extend(logits)) and not draft.finished:
            logits = yield scoring
        reply = draft.reply((yield WaitForReader()), prompt_tokens, cached_tokens)

        calls = {"tool_calls": reply.tool_calls} if reply.tool_calls else {}
        transcript.messages.append({"role": "assistant", "content": reply.text, **calls})
        if dropped := (yield from self.remember(state, options, transcript, prompt, scoring)):
            reply = replace(reply, dropped_tokens=dropped)
        if receipt:
            receipt.keep(state.receipts, reply)
        return reply

    @verb
    def annotate(self, state: ChatState, note: Any, /) -> None:
        """Keep data with the session that the model never sees. `view("note")` reads it."""
        state.note.commit(note)

    @verb
    def observe(self, state: Any, media: Any, /, **options: Any) -> Any:
        """Add an image, a list of them or a video's frames, with no reply."""
        raise InvalidInput("this model takes only text; to observe, use one such as SmolVLM2")

    # What a model with media or a window does otherwise.

    def reader(self, state: Any = None) -> ReadMedia:
        """Reads the media of one request or, with a `state`, of a session's own messages."""
        return refuse_media

    def show(self, state: Any, request: Request, messages: list[Message]) -> Turn[list[Message]]:
        """Get ready for a prompt of these messages, and give those that it should have."""
        yield from ()
        return messages

    def open_window(self, state: Any, size: object) -> None:
        raise InvalidInput("window needs a model on the fused path; leave it out for this one")

    def window(self, state: Any) -> Window | None:
        return None

    def remember(
        self, state: Any, options: Options, transcript: Transcript, prompt: Prompt, scoring: Any
    ) -> Turn[int]:
        """End a turn, and give how many tokens a window has left behind."""
        yield from ()
        transcript.commit()
        has_media = min(prompt.tokens, default=0) < 0
        state.tokens.commit(np.array(prompt.tokens, np.int64 if has_media else np.int32))
        prompt.context.write(state.context)
        return 0

    def prompt(self, state: ChatState, request: Request, messages: list[Message]) -> Prompt:
        tokens = self.render(state, request.options, messages)
        if len(tokens) >= self.max_context and not self.window(state):
            raise self._overflow(f"{len(tokens)} tokens")
        key, weights = request.adapter or self._adapter(state, request.options) or ("", None)
        before, held = Context.read(state.context), state.tokens.view().tolist()
        reusable = common_prefix(held, tokens) if key == before.adapter else 0
        # Rows behind a window cannot be computed again, so a prompt takes them all or none.
        if before.skipped and not len(held) == reusable < len(tokens):
            reusable = 0
        context = Context(key, before.skipped if reusable else 0, before.forgotten)
        salt = (request.options.cache_salt, key) if key else request.options.cache_salt
        return Prompt(tokens, reusable, salt, weights, context)

    def render(self, state: ChatState, options: Options, messages: list[Message]) -> list[int]:
        if not messages:
            raise InvalidInput("there is nothing to answer; send text, or messages=")
        if options.instructions:
            messages = [{"role": "system", "content": options.instructions}, *messages]
        text = self.template.render(messages, options.offered_tools(state.tools.view() or []))
        if not self.window(state):
            self._refuse_if_hopeless(len(text))
        if not (tokens := self.tokenizer.encode(text)):
            raise InvalidInput("the chat template makes an empty prompt of these messages")
        # In a step, such a token would fail the whole batch, or leave a GPU unusable.
        if self.tokenizer.vocab_size > self.vocab_size and max(tokens) >= self.vocab_size:
            raise InvalidInput(
                f"the messages spell {self.tokenizer.spelling(max(tokens))!r}, a token that the "
                "tokenizer has and the model lacks; leave it out"
            )
        return tokens

    def _adapter(self, state: ChatState | None, options: Options) -> Applied | None:
        name, scale = options.adapter, options.adapter_scale
        if name is None and state and (own := state.adapter.view()):
            name, scale = own.get("adapter"), own.get("adapter_scale") if scale is None else scale
        if name is None:
            if scale is not None:
                raise InvalidInput("adapter_scale needs an adapter; give adapter= too")
            return None
        if self.adapters is None:
            raise InvalidInput("this model takes no adapters; leave adapter out")
        return self.adapters.get(name, 1.0 if scale is None else scale)

    def _draft(self, state: ChatState, tokens: list[int], options: Options) -> Draft:
        if self.window(state):
            limit = options.max_tokens or self.max_context
        else:
            limit = min(self.max_context - len(tokens), options.max_tokens or self.max_context)
        tools = options.offered_tools(state.tools.view() or [])
        constraint = self.grammars.constraint(options, tools)
        reader = CallReader(self.template.syntax, tools) if tools else None
        return Draft(self.tokenizer, options, tokens, limit, constraint, reader)

    def _refuse_if_hopeless(self, characters: int) -> None:
        """Saves tokenising a huge text only to find it too long."""
        if characters > self.max_context * self.tokenizer.longest_token:
            raise self._overflow(f"over {characters // self.tokenizer.longest_token} tokens")

    def _overflow(self, size: str) -> ContextOverflow:
        return ContextOverflow(
            f"the prompt has {size}, but the model's context of {self.max_context} "
            "must hold the reply too; shorten the message, rewind, or start a new session"
        )
