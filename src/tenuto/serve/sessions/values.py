"""A model's own values in requests and answers: msgpack where the client says so, or else JSON."""

import asyncio
from typing import Any, TypeVar

import numpy as np
import torch
from fastapi import Request
from fastapi.exceptions import RequestValidationError
from numpy.typing import NDArray
from pydantic import ValidationError
from starlette.responses import Response

from tenuto.serve.http.bodies import Body
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Json
from tenuto.serve.http.json_body import MAX_VALUES, parse, read_body
from tenuto.wire.values import MSGPACK, pack, plain, unpack

VALUES: dict[str, Any] = {"application/json": {}, MSGPACK: {}}

Shape = TypeVar("Shape", bound=Body)


def either_way(shape: type[Body]) -> dict[str, Any]:
    """For the OpenAPI page."""
    content = {"application/json": {"schema": shape.model_json_schema()}}
    return {"requestBody": {"description": f"JSON, or the same as {MSGPACK}", "content": content}}


async def read(request: Request, shape: type[Shape]) -> Shape:
    chunks = read_body(request, request.app.state.max_body_bytes)
    data, context = b"".join([chunk async for chunk in chunks]), context_of(request)
    context.body_bytes = len(data)
    is_packed = request.headers.get("content-type", "").startswith(MSGPACK)
    return checked(await context.off_loop(decode if is_packed else parse, data or b"{}"), shape)


def decode(data: bytes) -> Any:
    return unpack(data, max_values=MAX_VALUES, as_tensor=_as_tensor)


def checked(body: object, shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate(body)
    except ValidationError as error:
        faults = [fault | {"loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from None


async def answer(request: Request, body: dict[str, Any]) -> Response:
    if MSGPACK in request.headers.get("accept", ""):
        return Response(await asyncio.to_thread(pack, body), media_type=MSGPACK)
    return await asyncio.to_thread(lambda: Json(plain(body)))


def _as_tensor(array: NDArray[Any], name: str) -> torch.Tensor:
    """An array is wider than its tensor only where NumPy lacks the dtype."""
    tensor = torch.from_numpy(array)
    if array.dtype == np.float32 and name == "bfloat16":
        return tensor.bfloat16()
    return tensor
