"""A chat model: a decoder, a kind of cache, what it makes of media, and its policy on context."""

import os
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import copy_context
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tenuto.errors import InvalidInput, require_bool
from tenuto.kernels.runner import Decoder
from tenuto.models.adapters import KEPT_ADAPTERS, Adapters, Applied
from tenuto.models.chat.dialects.families import dialect_of
from tenuto.models.chat.dialects.markers import Marks
from tenuto.models.chat.grammar import Grammars
from tenuto.models.chat.media import Media
from tenuto.models.chat.messages import Message, parse_content, parse_messages, parse_text
from tenuto.models.chat.options import Options
from tenuto.models.chat.prompts import Encoded, Prompter
from tenuto.models.chat.raw import RawTurn
from tenuto.models.chat.receipts import Receipt, stored_reply
from tenuto.models.chat.reply import Audience
from tenuto.models.chat.request import Request, is_token_ids, overflow, parse_token_ids
from tenuto.models.chat.state import ChatState, Context, chat_objects, session_date
from tenuto.models.chat.template import ChatTemplate
from tenuto.models.chat.token_turn import TokenTurn
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.tools import Tool, parse_tools
from tenuto.models.chat.turn import ChatTurn
from tenuto.models.chat.window import FixedContext
from tenuto.models.text.cache.base import SequenceCache
from tenuto.models.text.cache.paged import WINDOW_MARGIN
from tenuto.models.text.cache.recurrent import RecurrentCache
from tenuto.ops.migration import StoredState
from tenuto.ops.model import Model, SideEvent, Turn, prepared_by, refuse_unknown, verb
from tenuto.ops.reply import Reasoning, Reply, Scores, Usage
from tenuto.ops.work import BackgroundJob
from tenuto.state import PagePool
from tenuto.state.state import thaw

# Only for estimating a turn's memory before it is tokenised and its reply is known.
CHARACTERS_PER_TOKEN = 3
TYPICAL_REPLY_TOKENS = 256

MAX_CANDIDATES = 4096
_SETTINGS = ("system", "messages", "tools", "adapter", "adapter_scale", "window", "raw")
_RAW_SETTINGS = ("raw", "adapter", "adapter_scale")
_READING_OPTIONS = (
    *("adapter", "adapter_scale", "cache_salt", "instructions", "priority", "tools"),
    *("reasoning_effort", "chat_template_kwargs"),
)


class ChatModel(Model):
    run_ahead = 64

    def __init__(
        self,
        decoder: Decoder,
        cache: type[SequenceCache],
        tokenizer: ChatTokenizer,
        identity: Mapping[str, str],
        adapters: Adapters,
        *,
        media: Media | None = None,
        context_policy: FixedContext | None = None,
        former_identities: Callable[[], Iterable[Mapping[str, str]]] = tuple,
        speculates: bool = False,
        has_experts: bool = False,
    ) -> None:
        """`former_identities` gives what `identity` was, for the same files, on another path."""
        self.decoder, self.cache = decoder, cache
        self.tokenizer, self.adapters = tokenizer, adapters
        self.media, self.context_policy = media or Media(), context_policy or FixedContext()
        self.max_context, self.vocab_size = decoder.max_context, decoder.vocab_size
        self.cache_groups, self.cache_device = decoder.cache_groups, decoder.device
        self.buffers_on_device = issubclass(cache, RecurrentCache)
        self.arithmetic, self.speculates = decoder.arithmetic, speculates
        self.has_experts = has_experts
        if self.cache_device != "cpu":
            self.step_tokens = 2048
        self.template = ChatTemplate(tokenizer)
        self.grammars = Grammars(self.template, self.vocab_size)
        self.no_marks = Marks(dialect_of("", None), {}, tokenizer.decode)
        """For text that is in no dialect."""
        self._other_grammars = lru_cache(KEPT_ADAPTERS)(
            lambda source: Grammars(ChatTemplate(tokenizer, source), decoder.vocab_size)
        )
        self._identity = {**identity, "tokenizer": tokenizer.identity}
        self._former_identities = former_identities
        self._cache_names: Collection[str] = ()

    @property
    def identity(self) -> Mapping[str, str]:
        return self._identity

    def was_identified_as(self, identity: Mapping[str, str], /) -> bool:
        return self._is_with_our_tokenizer(identity, lambda: [self._identity])

    def migrates_from(self, identity: Mapping[str, str], /) -> bool:
        return self._is_with_our_tokenizer(identity, self._former_identities)

    @property
    def sees(self) -> bool:
        return self.media.sees

    def new_state(self, pool: PagePool) -> ChatState:
        self.decoder.runner(pool.arenas)  # So that no request waits while it gets ready.
        cache = self.cache.objects(self.decoder, pool)
        self._cache_names = tuple(cache)
        return ChatState(keep_turns=0, **chat_objects(), **cache, **self.media.objects())

    def start(self, state: ChatState, /, **settings: Any) -> None:
        refuse_unknown("session setting", settings, (*_SETTINGS, *self.media.settings))
        raw = settings.get("raw", False)
        require_bool("raw", raw)
        if raw:
            refuse_unknown("setting for a raw session", settings, _RAW_SETTINGS)
            state.raw.commit(True)
        if isinstance(settings.get("system"), os.PathLike):
            raise InvalidInput("system must be text, not a path; give what the file holds")
        self.media.survey(settings.get("messages"), None)
        messages = parse_messages(settings.get("messages", []), self.media.reader(state))
        if "system" in settings:
            system = parse_text(settings["system"], "system")
            self.refuse_if_hopeless([system])
            messages.insert(0, {"role": "system", "content": system})
        if "window" not in settings:
            self.refuse_if_hopeless(Request(messages, Options()).texts)
        state.messages.extend(messages)
        adapter = None
        if chosen := {name: settings[name] for name in settings if name.startswith("adapter")}:
            adapter = self.find_adapter(Options.parse(chosen, self.vocab_size))
            state.adapter.commit(chosen)
        grammars = self.grammars_for(adapter)
        if tools := parse_tools(settings.get("tools", [])):
            self.refuse_if_hopeless(
                [str(each["function"].get("description", "")) for each in tools]
            )
            grammars.constraint(Options(), tools)
            state.tools.commit(tools)
        if grammars.template.shows_date:
            session_date(state)
        if "window" in settings:
            prompter = self.prompter(grammars.template, state, Options(), tools)
            encode = prompter._replace(check=None).encode
            self.context_policy.open(state, settings["window"], lambda each: encode(each).tokens)
        self.media.start(state, settings, self.context_policy.window(state))

    def check_state(self, state: ChatState, /) -> None:
        messages, tools = state.messages.view(), state.tools.view() or []
        read = self.media.reader(state)
        if parse_messages(messages, read) != messages or parse_tools(tools) != tools:
            raise ValueError("its messages or tools are not in their stored form")
        tokens, context = state.tokens.ids(), Context.read(state.context)
        Encoded.read(tokens, state.tokens.note)
        Options.parse(state.adapter.view() or {}, self.vocab_size)
        self.context_policy.check(state)
        if state.date.view() is not None:
            session_date(state)
        if context.forgotten and not self.context_policy.window(state):
            raise ValueError("it has dropped messages, but has no window")
        if context.skipped and state.kv.sequence.seen != context.skipped + len(tokens):
            raise ValueError("its tokens do not describe its attention state")
        self.cache.check(self.decoder, state)
        self.media.check(state)
        for _, _, reply in state.receipts.view():
            stored_reply(reply)

    def derived(self, state: ChatState, /) -> Collection[str]:
        return self._cache_names if self.context_policy.can_rebuild(state) else ()

    def migrate(self, state: ChatState, stored: StoredState, /) -> None:
        """Its settings have given it its tools, adapter and window."""
        if not {"messages", "tokens"} <= stored.records.keys():
            raise ValueError("it is not a chat")
        stored.copy_to(state, "messages", "receipts", "spent_keys", "note", "date")
        self.media.migrate(state, stored)
        if state.raw.view():
            if "tokenizer" in stored.changed:
                raise ValueError("its token ids are another tokenizer's")
            stored.copy_to(state, "tokens")
            if max(state.tokens.ids(), default=0) >= self.vocab_size:
                raise ValueError("it has a token that this model lacks")

    def erase_caches(self, among: Callable[[bytes], bool], /) -> None:
        self.grammars.clear()
        self._other_grammars.cache_clear()

    def prepare(self, content: Any, /, **options: Any) -> Request:
        given, read = options.pop("messages", None), self.media.reader()
        parsed = Options.parse(options, self.vocab_size)
        if isinstance(given, list | tuple) and len(given) > self.max_context:
            raise overflow(f"{len(given)} messages", self.max_context)
        self.media.survey(given, None if is_token_ids(content) else content)
        messages = [] if given is None else parse_messages(given, read)
        raw: str | array[int] | None = None
        if is_token_ids(content) and not messages:
            raw = parse_token_ids(content, "the message", self.vocab_size, self.max_context)
        elif content is not None:
            content = parse_content(content, "the message", read)
            raw = content if isinstance(content, str) and not messages else None
            messages.append({"role": "user", "content": content})
        receipt = Receipt.of(raw.tobytes() if isinstance(raw, array) else messages, parsed)
        adapter = self.find_adapter(parsed) if parsed.adapter else None
        request = Request(messages, parsed, receipt, adapter, read, raw, caller=copy_context())
        least = sum(map(len, request.texts)) // self.tokenizer.longest_token
        if least > self.max_context and not parsed.truncate_to:
            raise overflow(f"over {least} tokens", self.max_context)
        # A bad schema is refused before the turn waits for anything.
        tools = [] if parsed.tools is None else parsed.offered_tools([])
        self.grammars_for(adapter).constraint(parsed, tools)
        return request

    def priority(self, request: Request, /) -> int:
        return request.options.priority

    def turn_bytes(self, request: Request, /) -> int:
        limit = request.options.max_tokens
        reply = TYPICAL_REPLY_TOKENS if limit is None else min(limit, TYPICAL_REPLY_TOKENS)
        shown, media_bytes = self.media.growth(request)
        said = sum(map(len, request.texts)) // CHARACTERS_PER_TOKEN or len(request.raw or ())
        tokens = said + shown + reply + max(map(len, request.candidates), default=0)
        return self.cache.growth(self.decoder, min(tokens, self.max_context)) + media_bytes

    def headroom_bytes(self, request: Request, settings: Mapping[str, Any], /) -> int:
        """A window's rows cannot be preempted, so its turn waits for the worst case.

        That is the window at the end of the prompt, and another at the end of the reply.
        """
        if type(window := settings.get("window")) is not int:
            return 0
        limit = request.options.max_tokens
        lengths = window + WINDOW_MARGIN, window if limit is None else min(limit, window)
        return sum(self.cache.growth(self.decoder, tokens) for tokens in lengths)

    def turn(
        self, state: ChatState, request: Request, /, audience: Audience | None = None
    ) -> Turn[Reply]:
        audience, receipt = audience or Audience(), request.receipt
        if receipt and (reply := receipt.find(state)):
            if reply.reasoning:
                yield from audience.tell(SideEvent(Reasoning(reply.reasoning)))
            yield from audience.tell(reply.text or None)
            return reply
        turn = yield from self._begin(state, request)
        reply = yield from turn.reply(audience)
        if receipt:
            receipt.keep(state, reply)
        return reply

    def _prepare_candidates(self, candidates: Any, **options: Any) -> Request:
        own = ("messages", "continue_final_message", "top_logprobs")
        refuse_unknown("option", options, (*_READING_OPTIONS, *own))
        if not isinstance(candidates, list | tuple) or len(candidates) > MAX_CANDIDATES:
            raise InvalidInput(
                f"score takes a list of up to {MAX_CANDIDATES} texts or lists of ids"
            )
        encoded = []
        for index, each in enumerate(candidates):
            where = f"candidates[{index}]"
            if is_token_ids(each):
                encoded.append(parse_token_ids(each, where, self.vocab_size, self.max_context))
            else:
                encoded.append(self.encode_text(parse_text(each, where)))
        return self.prepare(None, max_tokens=0, **options)._replace(candidates=encoded)

    @verb
    @prepared_by(_prepare_candidates)
    def score(self, state: ChatState, request: Request, /, **_: Any) -> Turn[list[Scores]]:
        """The logprobs of each candidate as what comes next. The session stays as it is."""
        turn = yield from self._begin(state, request)
        found = yield from turn.score()
        _leave_unchanged(state)
        return found

    def _prepare_prompt(self, content: Any = None, **options: Any) -> Request:
        return self.prepare(content, **options | {"max_tokens": 0, "min_tokens": 0})

    @verb
    @prepared_by(_prepare_prompt)
    def tokenize(self, state: ChatState, request: Request, /, **_: Any) -> Turn[list[int]]:
        """The prompt that `send` would make of the same arguments. The session stays as it is."""
        turn = yield from self._begin(state, request)
        tokens = yield from turn.prompt()
        _leave_unchanged(state)
        return tokens.tolist()

    def _prepare_messages(self, messages: Any, **options: Any) -> Request:
        refuse_unknown("option", options, (*_READING_OPTIONS, "idempotency_key"))
        if not (isinstance(messages, list | tuple) and messages):
            raise InvalidInput("append takes a list of one or more messages")
        return self.prepare(None, messages=messages, max_tokens=0, **options)

    @verb
    @prepared_by(_prepare_messages)
    def append(self, state: ChatState, request: Request, /, **_: Any) -> Turn[Usage]:
        """Add messages, with no reply."""
        if request.receipt and (reply := request.receipt.find(state)):
            return reply.usage
        turn = yield from self._begin(state, request)
        if not isinstance(turn, ChatTurn):
            raise InvalidInput("a raw session has no messages; send to it with max_tokens=0")
        usage = yield from turn.append()
        if request.receipt:
            request.receipt.keep(state, Reply("", [], [], "stop", usage))
        return usage

    def _prepare_edit(self, old: Any, new: Any) -> Request:
        if not (isinstance(old, list | tuple) and isinstance(new, list | tuple)):
            raise InvalidInput("edit takes two lists of messages: the chat's last, and new ones")
        self.media.survey(new, None)
        messages = parse_messages(new, read := self.media.reader())
        # It makes no prompt, so its images may outgrow the context, as its text may.
        options = Options(max_tokens=0, truncate_to=self.max_context)
        return Request(messages, options, media=read, caller=copy_context(), replaced=list(old))

    @verb
    @prepared_by(_prepare_edit)
    def edit(self, state: ChatState, request: Request, /, **_: Any) -> Turn[list[Message]]:
        """Put `new` in place of the last messages, which must be `old`, and give them as stored."""
        turn = yield from self._begin(state, request)
        if not isinstance(turn, ChatTurn):
            raise InvalidInput("a raw session has no messages to edit; rewind it")
        yield from turn.edit()
        return request.messages

    def _prepare_frames(self, media: Any, /, **options: Any) -> Request:
        if not self.sees:
            raise InvalidInput("this model takes only text; to observe, use one such as SmolVLM2")
        refuse_unknown("option", options, ("idempotency_key", "cache_salt"))
        parsed, album = Options.parse(options, self.vocab_size), self.media.reader()
        self.media.survey(None, media)
        content = parse_content(media, "media", album)
        if isinstance(content, str) or any(part["type"] != "image" for part in content):
            raise InvalidInput(
                "observe takes images or video, such as a pathlib.Path; text goes to send"
            )
        receipt = Receipt.of([{"observed": content}], parsed)
        parsed = parsed.model_copy(update={"max_tokens": 0})
        messages = [{"role": "user", "content": content}]
        return Request(messages, parsed, receipt, media=album, caller=copy_context())

    @verb
    @prepared_by(_prepare_frames)
    def observe(self, state: ChatState, request: Request, /, **_: Any) -> Turn[Usage]:
        """Add an image, a list of them or a video's frames, with no reply."""
        return self.append(state, request)

    @verb
    def annotate(self, state: ChatState, note: Any, /) -> None:
        """Keep data with the session that the model never sees. `view("note")` reads it."""
        state.note.commit(note)

    def prompter(
        self, template: ChatTemplate, state: ChatState, options: Options, tools: list[Tool]
    ) -> Prompter:
        text = options.instructions
        system = [{"role": "system", "content": text}] if text else []
        variables = template.variables(options.reasoning_effort, options.chat_template_kwargs)
        today = session_date(state) if template.shows_date else None
        check = None if self.context_policy.window(state) else self.refuse_if_hopeless
        return Prompter(template, system, tools, variables, today, check)

    def grammars_for(self, adapter: Applied | None) -> Grammars:
        """With the template that goes with them, which is the adapter's if it has one."""
        source = adapter.template if adapter else None
        if source in (None, self.template.source):
            return self.grammars
        return self._other_grammars(source)

    def find_adapter(self, options: Options, state: ChatState | None = None) -> Applied | None:
        """The turn's, or else the session's. It may read files."""
        name, scale = options.adapter, options.adapter_scale
        if name is None and state and (own := state.adapter.view()):
            name, scale = own.get("adapter"), own.get("adapter_scale") if scale is None else scale
        if name is None and scale is not None:
            raise InvalidInput("adapter_scale needs an adapter; give adapter= too")
        adapter = None if name is None else self.adapters.get(name, 1.0 if scale is None else scale)
        self.grammars_for(adapter)  # So that its template is not compiled inside a step.
        return adapter

    def encode_text(self, text: str, *, opens: bool = False) -> "array[int]":
        self.refuse_if_hopeless([text])
        ids = array("q", self.tokenizer.encode_text(text, opens=opens))
        if ids:
            self.require_known(ids)
        return ids

    def refuse_if_hopeless(self, texts: list[str]) -> None:
        """Tokenising takes 200 bytes a character, so a huge text is counted piece by piece."""
        if sum(map(len, texts)) > 6 * self.max_context:
            least = self.tokenizer.count_at_least(
                "\n".join(texts), self.max_context + 2 * len(texts)
            )
            if least - 2 * len(texts) >= self.max_context:
                raise overflow(f"over {self.max_context} tokens", self.max_context)

    def require_known(self, tokens: "array[int]") -> None:
        if not tokens:
            raise InvalidInput("the chat template makes an empty prompt of these messages")
        # In a step, such a token would fail the whole batch, or leave a GPU unusable.
        if (highest := int(np.max(tokens))) >= self.vocab_size:
            raise InvalidInput(
                f"the messages spell {self.tokenizer.spelling(highest)!r}, a token that the "
                "tokenizer has and the model lacks; leave it out"
            )

    def _is_with_our_tokenizer(
        self, identity: Mapping[str, str], among: Callable[[], Iterable[Mapping[str, str]]]
    ) -> bool:
        tokenizer = identity.get("tokenizer")
        if tokenizer != self.tokenizer.identity and tokenizer != self.tokenizer.former_identity:
            return False
        return any(identity == {**each, "tokenizer": tokenizer} for each in among())

    def _begin(self, state: ChatState, request: Request) -> Turn[TokenTurn]:
        """With the session's adapter, if the request names none."""
        options = request.options
        if not request.adapter and (len(state.adapter) or options.adapter_scale is not None):
            assert request.caller is not None
            find = partial(request.caller.run, self.find_adapter, options, state)
            request = request._replace(adapter=(yield BackgroundJob(find)))
        return (RawTurn if state.raw.view() else ChatTurn)(self, state, request)


def _leave_unchanged(state: ChatState) -> None:
    """Drop the working copy. Values kept to restore it would be pages that no spill can free."""
    thaw(state, {})
