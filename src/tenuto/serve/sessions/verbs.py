"""The routes that call a session's `send`, or a verb of its model's own, with any values."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import numpy as np
import torch
from fastapi import APIRouter, Header, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.engine.aio import AsyncSession
from tenuto.errors import InvalidInput, NotFound, TenutoError, UnsupportedType
from tenuto.models.speech.model import SpeechModel
from tenuto.serve.http.bodies import Body, DictOf, ListOf, example
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import Json, invalid
from tenuto.serve.service import Service
from tenuto.serve.sessions.values import VALUES, answer, either_way, read

Key = Annotated[str | None, Header(alias="idempotency-key")]
_Array = np.ndarray | torch.Tensor

# What Python, NumPy and PyTorch raise for a wrong type or shape.
_ABOUT_INPUT = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, AssertionError, RuntimeError),
)

_log = logging.getLogger("tenuto.serve")


class Arguments(Body):
    model_config = example(arguments=["Name a river."], options={"max_tokens": 32})

    arguments: ListOf[Any] = Field([], description="Those without names")
    options: DictOf[Any] = Field({}, description="Those with names")


class Content(Body):
    content: Any = None
    options: DictOf[Any] = {}  # noqa: RUF012 (pydantic copies it)


class Verbs:
    """What clients may call: `send`, and the model's verbs that a session's members do not hide."""

    def __init__(self, service: Service) -> None:
        self._service = service
        model = service.require_chat() if service.is_chat else service.engine.model
        self._methods = {
            name: getattr(model, name)
            for name in dir(model)
            if hasattr(inspect.getattr_static(model, name, None), "is_verb")
            and not (name.startswith("_") or hasattr(AsyncSession, name))
        }
        # A speech model wraps a chat. Its other verb, `detect_speech`, is for the server alone.
        if isinstance(service.engine.model, SpeechModel):
            self._methods["transcribe"] = service.engine.model.transcribe
        self.names = ["send", *self._methods]

    async def admit(self, context: RequestContext, name: str, call: Arguments) -> None:
        """Refuse a call that cannot or may not be made, and fetch the images that it names."""
        if name not in self.names:
            raise NotFound(f"this model has no verb {name!r:.80}; it has {', '.join(self.names)}")
        if taken := call.options.keys() & {"self", "ahead", *(["content"] * (name == "send"))}:
            raise invalid(f"{taken.pop()} is not an option; leave it out of options", "options")
        if name != "send":
            # The first parameter is the state or, of a verb's `prepare`, the model.
            method = getattr(self._methods[name], "prepare", self._methods[name])
            _check_call(name, method, [None, *call.arguments], call.options)
        elif len(call.arguments) > 1:
            raise invalid("send takes one argument, the content; name the rest", "arguments")
        else:
            prepare = self._service.engine.model.prepare
            _check_call(name, prepare, call.arguments or [None], call.options)
        if self._service.is_chat and name != "annotate":
            await context.off_loop(_refuse_array_fields, [call.arguments, *call.options.values()])
        await fetch_images(self._service, context, call.arguments, call.options)


def routes(service: Service) -> APIRouter:
    router, verbs = APIRouter(prefix="/v1", tags=["sessions"]), Verbs(service)
    answers: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": VALUES}}}

    @router.get("/verbs")
    async def list_verbs() -> Response:
        return Json({"object": "list", "data": verbs.names})

    @router.post("/sessions/{id}/verbs/{name}", openapi_extra=either_way(Arguments), **answers)
    async def call_verb(request: Request, id: str, name: str, key: Key = None) -> Response:
        """Call `send`, or a verb such as a chat's `score`. What it returns is the `reply`."""
        return await call(request, id, name, await read(request, Arguments), key)

    if not service.is_chat:

        @router.post("/sessions/{id}/turns", openapi_extra=either_way(Content), **answers)
        async def take_turn(request: Request, id: str, key: Key = None) -> Response:
            """What the turn returns is the `reply`. To stream, open a WebSocket at `../stream`."""
            body = await read(request, Content)
            given = Arguments(arguments=[body.content], options=body.options)
            return await call(request, id, "send", given, key)

    async def call(request: Request, id: str, name: str, body: Arguments, key: Key) -> Response:
        context, session = context_of(request), await service.find(request, id)
        if key is not None and not service.is_chat:
            raise invalid(
                "only a chat keeps replies by Idempotency-Key; leave it out, and before a retry "
                "see whether the session's `turns` has gone up"
            )
        if key is not None:
            body.options["idempotency_key"] = key
        with service.queue_slots(any_model=True):
            await verbs.admit(context, name, body)
            if name == "send" and service.is_chat:  # So that it is in the metrics.
                given = body.options | {"content": next(iter(body.arguments), None)}
                reply = await service.turn(context, session, given, _ignore)
            else:
                with model_errors(service):
                    reply = await getattr(session, name)(*body.arguments, **body.options)
        with already_ran():
            return await answer(request, {"reply": reply})

    return router


@contextmanager
def model_errors(service: Service) -> Iterator[None]:
    """A program's own model refuses input with any error, which its caller needs to read."""
    try:
        yield
    except _ABOUT_INPUT as error:
        if service.is_chat or isinstance(error, TenutoError):
            raise
        _log.warning("the model raised an error", exc_info=error)
        raise InvalidInput(f"the model raised {type(error).__name__}: {error!s:.500}") from error


@contextmanager
def already_ran() -> Iterator[None]:
    try:
        yield
    except UnsupportedType as error:
        raise UnsupportedType(f"the call took effect, but in its reply {error}") from error


async def fetch_images(
    service: Service, context: RequestContext, arguments: list[Any], options: Mapping[str, Any]
) -> None:
    """Each argument is content or a list of messages. What is neither is the model's to refuse."""
    lists = [each for each in (*arguments, options.get("messages")) if isinstance(each, list)]
    inner = (each.get("content") for some in lists for each in some if isinstance(each, dict))
    await service.fetch_images(context, [*arguments, *inner])


async def _ignore(output: object) -> None:
    pass


def _refuse_array_fields(value: object) -> None:
    """A chat compares the fields of messages and parts with text, which an array cannot bear."""
    if isinstance(value, dict):
        for name, field in value.items():
            if name != "content" and isinstance(field, _Array):
                raise InvalidInput(f"{name!r:.80} cannot be an array; give text or JSON data")
        value = list(value.values())
    for each in value if isinstance(value, list | tuple) else ():
        _refuse_array_fields(each)


def _check_call(
    name: str, method: Callable[..., Any], arguments: list[Any], options: Mapping[str, Any]
) -> None:
    try:
        given = inspect.signature(method).bind(*arguments, **options).arguments
    except TypeError as error:
        raise InvalidInput(f"{name}: {error!s:.200}") from None
    refuse_paths(name, method, given)


def refuse_paths(name: str, method: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """A parameter is a path by its annotation or its default. An array can never name one."""
    try:
        signature = inspect.signature(method, eval_str=True)  # An alias may stand for a path.
    except (NameError, AttributeError, TypeError, SyntaxError):  # Only a type checker can read it.
        signature = inspect.signature(method)
    for each in signature.parameters.values():
        is_path = "Path" in str(each.annotation) or isinstance(each.default, os.PathLike)
        if is_path and not isinstance(given.get(each.name), _Array | None):
            raise InvalidInput(
                f"{name}: {each.name} is a path on the server, which a client may not name; "
                "leave it out"
            )
