"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.models.chat.request import parse_token_ids
from tenuto.serve.http.bodies import Adapted, ListOf, Message, Modelled, Templating, Tool, example
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Json, invalid
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.service import Service


class ToTokenize(Modelled, Templating):
    model_config = example(prompt="Name a river.")

    prompt: str | None = Field(None, description="As /v1/completions takes it")
    add_special_tokens: bool = True
    messages: ListOf[Message] | None = Field(None, description="As a chat completion takes them")
    tools: ListOf[Tool] | None = None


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
            opens = body.add_special_tokens
            tokens = list(await asyncio.to_thread(chat.encode_text, body.prompt, opens=opens))
        else:
            arguments: dict[str, Any] = body.given(Templating) | body.given(Adapted)
            arguments |= {"messages": body.messages, "tools": body.tools}
            async with await service.engine.session(tenant=context.tenant) as session:
                tokens = await service.tokenize(context, session, arguments)
        return Json({"count": len(tokens), "max_model_len": chat.max_context, "tokens": tokens})

    @router.post("/detokenize")
    async def detokenize(body: ToDetokenize) -> Response:
        chat = service.require_chat()
        service.choose_model(body)

        def decode() -> str:
            tokens = parse_token_ids(body.tokens, "tokens", chat.vocab_size, chat.max_context)
            return chat.tokenizer.decode(tokens.tolist(), keep_special=True)

        return Json({"prompt": await asyncio.to_thread(decode)})

    return router
