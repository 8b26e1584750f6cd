"""The dashboard and the OpenAPI page. Neither may load anything from another host."""

from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from starlette.responses import FileResponse, HTMLResponse, Response

from tenuto.errors import NotFound

_STATIC = Path(__file__).with_name("static")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'{}; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY.format(""),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # Or a link in a reply would be looked up unasked.
    "Cache-Control": "no-cache",
}

# Relative addresses, so that the page works wherever the app is mounted.
_DOCS = """<!doctype html>
<meta charset="utf-8"><title>tenuto API</title>
<link rel="icon" href="data:,"><link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script><script src="docs/start.js"></script>
"""
_START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null});'


def add_to(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return _file(_STATIC, "index.html")

    @app.get("/static/{name}", include_in_schema=False)
    async def dashboard_file(name: str) -> Response:
        return _file(_STATIC, name)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        policy = {"Content-Security-Policy": _POLICY.format(" 'unsafe-inline'")}
        return HTMLResponse(_DOCS, headers=_HEADERS | policy)

    @app.get("/docs/{name}", include_in_schema=False)
    async def docs_file(name: str) -> Response:
        if name == "start.js":
            return Response(_START, media_type="text/javascript", headers=_HEADERS)
        return _file(Path(str(resources.files("fastapi_swagger.resources"))), name)


def describe_api(generate: Callable[[], dict[str, Any]], *, needs_key: bool) -> dict[str, Any]:
    """FastAPI's document, corrected: it knows neither the keys nor the shape of our errors."""
    document = generate()
    components = document["components"]
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)
    for operation in (each for path in document["paths"].values() for each in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["4XX"] = {"description": "`{error: {message, type, param, code}}`"}
    if needs_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _file(folder: Path, name: str) -> Response:
    for path in folder.glob("*.*"):
        if path.name == name:
            return FileResponse(path, headers=_HEADERS)
    raise NotFound(f"there is no file {name!r:.80}")
