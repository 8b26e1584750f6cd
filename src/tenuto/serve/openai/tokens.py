"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.models.chat.request import parse_token_ids
from tenuto.serve.http.bodies import Adapted, ListOf, Message, Modelled, Templating, example
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Json, invalid
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai.bodies import Prompted
from tenuto.serve.service import Service

MAX_CHARACTERS = 2**20
"""A text up to this long is tokenised even if it is past the context, for its client to cut."""


class ToTokenize(Modelled, Prompted):
    model_config = example(prompt="Name a river.")

    prompt: str | None = Field(None, description="As /v1/completions takes it")
    add_special_tokens: bool = True
    messages: ListOf[Message] | None = Field(None, description="As a chat completion takes them")


class ToDetokenize(Modelled):
    tokens: ListOf[int]


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["tokens"], route_class=JsonRoute)

    @router.post("/tokenize")
    async def tokenize(request: Request, body: ToTokenize) -> Response:
        chat, context = service.require_chat(), context_of(request)
        service.choose_model(body)
        if (body.prompt is None) == (body.messages is None):
            raise invalid("give either prompt or messages", "prompt")
        if body.prompt is not None:
            if len(body.prompt) > MAX_CHARACTERS:
                await asyncio.to_thread(chat.refuse_if_hopeless, [body.prompt])
            opens = body.add_special_tokens
            tokens = await asyncio.to_thread(chat.tokenizer.encode_text, body.prompt, opens=opens)
        else:
            body.check_ending()
            arguments: dict[str, Any] = body.given(Templating) | body.given(Adapted)
            arguments |= {"messages": body.messages, "tools": body.tools}
            tokens = await service.tokenize(context, arguments)
        return Json({"count": len(tokens), "max_model_len": chat.max_context, "tokens": tokens})

    @router.post("/detokenize")
    async def detokenize(body: ToDetokenize) -> Response:
        chat = service.require_chat()
        service.choose_model(body)

        def decode() -> str:
            tokens = parse_token_ids(body.tokens, "tokens", chat.vocab_size, len(body.tokens))
            return chat.tokenizer.decode(tokens.tolist(), keep_special=True)

        return Json({"prompt": await asyncio.to_thread(decode)})

    @router.get("/tokenizer_info")
    async def describe_tokenizer() -> Response:
        """With this, lm-eval needs no copy of the tokenizer."""
        tokenizer = service.require_chat().tokenizer
        return Json({**tokenizer.named_tokens, "chat_template": tokenizer.template})

    return router
