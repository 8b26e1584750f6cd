"""OpenAI's text completions. Each choice is a temporary raw session, with no template."""

import asyncio
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.models.chat.options import MAX_TOP_LOGPROBS
from tenuto.models.chat.request import parse_token_ids
from tenuto.ops.reply import Reply, Scored, Scores
from tenuto.serve.http.bodies import ListOf, Sampling, example
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import invalid, to_json
from tenuto.serve.http.events import Emit, EventStream, event
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai import choices
from tenuto.serve.openai.bodies import OpenAIBody
from tenuto.serve.openai.logprobs import LogprobWriter
from tenuto.serve.service import Service

_SCORING_OPTIONS = ("adapter", "adapter_scale", "cache_salt", "priority")


class NewTextCompletion(OpenAIBody):
    model_config = example(prompt="The longest river is", max_tokens=8)

    prompt: str | ListOf[int] | ListOf[str] | ListOf[ListOf[int]]
    max_tokens: int = Field(16, ge=-1, description="0 only reads the prompt; -1 means no limit")
    n: int = Field(1, ge=1, le=choices.MAX_CHOICES)
    best_of: int | None = Field(None, description="Only the same as n")
    suffix: Literal[""] = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: dict[str, Any] | None = None
    add_special_tokens: bool = True
    return_token_ids: bool = False

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or type(self.prompt[0]) is int
        return [self.prompt] if is_one else list(self.prompt)


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["OpenAI"], route_class=JsonRoute)

    @router.post("/v1/completions")
    async def create_completion(request: Request, body: NewTextCompletion) -> Response:
        if body.best_of not in (None, body.n):
            raise invalid("best_of must equal n; ask for that many, with logprobs", "best_of")
        completion = _TextCompletion(service, context_of(request), body)
        return EventStream(completion.stream) if body.stream else await completion.whole()

    return router


class _Span(NamedTuple):
    """A stretch of a choice. A prompt's first token has no score."""

    text: str
    tokens: list[int]
    scores: list[Scored | None]


class _TextCompletion:
    def __init__(self, service: Service, context: RequestContext, body: NewTextCompletion) -> None:
        self._service, self._context, self._body = service, context, body
        self._head = choices.new_head("cmpl", "text_completion", service.choose_model(body))
        self._logprobs: LogprobWriter | None = None
        self._encoded: dict[int, str] = {}

    async def whole(self) -> Response:
        usage = await self._all_choices(None)
        encoded = [self._encoded[index] for index in sorted(self._encoded)]
        return choices.whole_answer(self._head, encoded, usage)

    async def stream(self, emit: Emit) -> None:
        await emit(choices.last_events(self._head, self._body, await self._all_choices(emit)))

    async def _all_choices(self, emit: Emit | None) -> dict[str, Any]:
        service, body, given = self._service, self._body, self._body.prompts
        with service.queue_slots(len(given) * body.n):
            if body.logprobs is not None:
                self._logprobs = await service.logprob_writer()
            prompts = await asyncio.to_thread(lambda: list(map(self._tokenized, given)))
            if body.echo and self._logprobs:
                prompts = await choices.together(map(self._scored, prompts))
            replies = await choices.together(
                self._choice(place * body.n + number, prompt, emit)
                for place, prompt in enumerate(prompts)
                for number in range(body.n)
            )
        return choices.usage_of(replies, body.n)

    def _tokenized(self, prompt: str | list[int]) -> _Span:
        chat = self._service.require_chat()
        if isinstance(prompt, str):
            tokens = chat.encode_text(prompt, opens=self._body.add_special_tokens).tolist()
        else:
            tokens = parse_token_ids(prompt, "prompt", chat.vocab_size, chat.max_context).tolist()
            prompt = chat.tokenizer.decode(tokens, keep_special=True)
        if not tokens:
            raise invalid("a prompt is empty; give text or token ids", "prompt")
        return _Span(prompt, tokens, [])

    async def _scored(self, prompt: _Span) -> _Span:
        service, (first, *rest) = self._service, prompt.tokens
        options = {name: getattr(self._body, name) for name in _SCORING_OPTIONS}
        async with await service.engine.session(raw=True, tenant=self._context.tenant) as session:
            await session.send([first], max_tokens=0, **options)
            (found,) = await session.score(
                [rest or ""], top_logprobs=self._body.logprobs, **options
            )
        return prompt._replace(scores=[None, *_scores_of(found)])

    async def _choice(self, index: int, prompt: _Span, emit: Emit | None) -> Reply:
        service, context, body = self._service, self._context, self._body
        arguments = choices.of_choice(body.given(Sampling), index % body.n) | {
            "content": prompt.tokens,
            "max_tokens": None if body.max_tokens == -1 else body.max_tokens,
            # With any number, each piece brings its tokens.
            "top_logprobs": body.logprobs
            or (0 if self._logprobs or body.return_token_ids else None),
            "response_format": body.response_format,
        }
        unsent = prompt if body.echo else _Span("", [], [])
        offset, tokens_sent, characters_sent = len(prompt.text) - len(unsent.text), 0, 0

        def describe(text: str, scores: list[Scored], finish: str | None) -> dict[str, Any]:
            nonlocal unsent, offset, tokens_sent, characters_sent
            before, unsent, tokens = unsent, _Span("", [], []), [each.token for each in scores]
            logprobs = self._logprobs and self._logprobs.in_columns(
                before.tokens, tokens, before.scores + scores, offset + len(before.text)
            )
            choice = {"index": index, "text": before.text + text, "logprobs": logprobs}
            if body.return_token_ids:
                choice["token_ids"] = tokens
                choice["prompt_token_ids"] = None if characters_sent else prompt.tokens
            offset += len(before.text + text)
            tokens_sent, characters_sent = tokens_sent + len(tokens), characters_sent + len(text)
            return choice | {"finish_reason": finish}

        async def on_output(output: Any) -> None:
            if emit and isinstance(output, str):
                choice = describe(output, getattr(output, "tokens", []), None)
                await emit(event(self._head | {"choices": [choice]}))

        arguments = await service.prepare(context, arguments)
        reply = await service.answer(context, arguments, on_output, raw=True)
        rest = reply.text[characters_sent:], _scores_of(reply)[tokens_sent:], reply.finish_reason
        last = await asyncio.to_thread(describe, *rest)
        if emit:
            await emit(event(self._head | {"choices": [last]}))
        else:
            self._encoded[index] = to_json(last)
        return reply


def _scores_of(found: Reply | Scores) -> list[Scored]:
    likeliest = found.top_logprobs or [[]] * len(found.token_ids)
    return list(map(Scored, found.token_ids, found.logprobs, likeliest))
