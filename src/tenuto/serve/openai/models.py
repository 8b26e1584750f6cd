"""OpenAI's list of models: the server's one, and each of its adapters."""

from datetime import UTC, datetime
from urllib.parse import unquote

from fastapi import APIRouter
from starlette.responses import Response

from tenuto.serve.http.errors import Json, Refusal
from tenuto.serve.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/models", tags=["OpenAI"])
    now = datetime.now(UTC)
    common = {"object": "model", "created": int(now.timestamp()), "owned_by": "tenuto"}
    common |= {"type": "model", "created_at": now.isoformat(), "lifecycle": "active"}  # Anthropic's
    if service.is_chat:  # By vLLM's name for it, OpenRouter's and Anthropic's.
        lengths = ("max_model_len", "context_length", "max_input_tokens")
        common |= dict.fromkeys(lengths, service.require_chat().max_context)
    names = [service.name, *service.adapters]
    models = {name: {"id": name, "display_name": name, **common} for name in names}
    for name in service.adapters:
        models[name]["parent"] = service.name

    @router.get("")
    async def list_models() -> Response:
        return Json({"object": "list", "data": list(models.values())})

    @router.get("/{name:path}")
    async def get_model(name: str) -> Response:
        if (model := models.get(unquote(name))) is None:
            known = ", ".join(map(repr, models))
            raise Refusal(404, "model_not_found", f"this server has only {known}")
        return Json(model)

    return router
