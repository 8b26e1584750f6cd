"""OpenAI's list of models: the server's one, and each of its adapters."""

import time
from urllib.parse import unquote

from fastapi import APIRouter
from starlette.responses import Response

from tenuto.serve.http.errors import Json, Refusal
from tenuto.serve.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/models", tags=["OpenAI"])
    common = {"object": "model", "created": int(time.time()), "owned_by": "tenuto"}
    if service.is_chat:  # By vLLM's name for it, and by OpenRouter's.
        lengths = ("max_model_len", "context_length")
        common |= dict.fromkeys(lengths, service.require_chat().max_context)
    models = {service.name: {"id": service.name, **common}}
    models |= {name: {"id": name, **common, "parent": service.name} for name in service.adapters}

    @router.get("")
    async def list_models() -> Response:
        return Json({"object": "list", "data": list(models.values())})

    @router.get("/{name:path}")
    async def get_model(name: str) -> Response:
        if (model := models.get(unquote(name))) is None:
            names = ", ".join(map(repr, models))
            raise Refusal(404, "model_not_found", f"this server has only {names}")
        return Json(model)

    return router
