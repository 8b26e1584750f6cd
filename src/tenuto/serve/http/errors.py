"""Every failure as an HTTP status and a body that OpenAI's clients and Anthropic's both read."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tenuto import errors

_log = logging.getLogger("tenuto.serve")

REFUSAL_HEADER = "x-tenuto-refusal"
"""Why a WebSocket was refused, for a cluster's front, whose client gives it no body."""

_STATUSES: dict[type[errors.TenutoError], int] = {
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.MissingExtra: 501,
    errors.StoreError: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {404: "not_found", 405: "method_not_allowed"}


class Json(Response):
    """Written in ASCII, so that text which is not valid Unicode cannot break an answer."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


to_json = json.JSONEncoder(separators=(",", ":"), default=vars).encode


class Refusal(HTTPException):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.code, self.param = code, param

    @property
    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status_code < 500 else "server_error"
        kind = _TYPES.get(self.status_code, usual)
        error = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": error}

    def response(self) -> Response:
        return Json(self.body, self.status_code, self.headers)

    def denial(self) -> Response:
        """The answer to a WebSocket's handshake."""
        reason = to_json({"code": self.code, "message": self.detail[:500], "param": self.param})
        return Json(self.body, self.status_code, {**(self.headers or {}), REFUSAL_HEADER: reason})


def invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal(400, errors.InvalidInput.code, message, param=param)


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "the server is stopping; try again")


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case errors.TenutoError():
            status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 400)
            return Refusal(status, error.code, str(error))
        case RequestValidationError():
            return _describe(error)
        case HTTPException():
            code = _CODES.get(error.status_code, errors.InvalidInput.code)
            message = f"{error.detail}; the routes are listed at /docs"
            return Refusal(error.status_code, code, message, headers=error.headers)
    _log.error("a request failed", exc_info=error)
    return Refusal(500, "internal_error", "the request failed; see the server's log")


def _describe(error: RequestValidationError) -> Refusal:
    first = error.errors()[0]
    path = [str(part)[:80] for part in first["loc"][1:]]
    if first["type"] == "unknown_field":
        path.append(first["msg"])
        return invalid(f"{'.'.join(path)} is not supported; leave it out", path[0])
    if not path:
        return invalid("the body must be a JSON object")
    return invalid(f"{'.'.join(path)}: {first['msg']}", path[0])
