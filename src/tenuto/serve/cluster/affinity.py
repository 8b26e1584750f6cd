"""A request's affinity key, which is equal for requests that want the same state."""

import hashlib
import json
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from tenuto.serve.http.errors import Refusal
from tenuto.serve.http.json_body import parse

CROWD = 32
"""More requests than this at once for one prefix spread to other replicas, which compute it too."""

_ID_IN_PATH = re.compile(r"/v1/(?:sessions|responses|conversations)/([^/]+)")
_MADE_ID = re.compile(r"(?:sess|resp|conv)_([0-9a-f]{8})[0-9a-f]{16,}")
"""See `RequestContext.new_id`."""
_ROUTED_BY_BODY = (
    *("/v1/sessions", "/v1/chat/completions", "/v1/messages"),
    *("/v1/responses", "/v1/responses/input_tokens"),
)


class Affinity(NamedTuple):
    key: str
    is_shared: bool = False
    """Whether it stands for a prefix, which any number of replicas may hold at once."""


def anywhere() -> Affinity:
    return Affinity(secrets.token_hex(4))


def of_id(tenant: str, id: object) -> Affinity:
    if not isinstance(id, str):
        return anywhere()
    made = _MADE_ID.fullmatch(id)
    return Affinity(made[1] if made else _key(tenant, id))


def needs_body(method: str, path: str) -> bool:
    return method == "POST" and path in _ROUTED_BY_BODY


def of_path(tenant: str, path: str) -> Affinity:
    """`path` still has its escapes."""
    found = _ID_IN_PATH.match(path)
    return of_id(tenant, found and unquote(found[1]))


def of_socket(tenant: str, path: str, session: str | None) -> Affinity | None:
    """None for a robot's, which has any other path and names its session later."""
    if path == "/v1/realtime":
        return of_id(tenant, session)
    return of_path(tenant, path) if path.startswith("/v1/sessions/") else None


def of_body(tenant: str, path: str, data: bytes) -> Affinity:
    """A body that makes no sense goes anywhere, to be refused there."""
    try:
        body = parse(data)
        if path == "/v1/sessions":
            return of_id(tenant, body.get("id"))
        match body.get("conversation"):
            case str(id) | {"id": id}:
                return of_id(tenant, id)
        if previous := body.get("previous_response_id"):
            return Affinity(of_id(tenant, previous).key, is_shared=True)
        opening = _opening(body.get("messages") or body["input"])
        return Affinity(_key(tenant, body.get("instructions"), opening), is_shared=True)
    except (ValueError, TypeError, LookupError, AttributeError, Refusal):
        return anywhere()


class Crowds:
    """Keeps a popular opening, such as a few-shot prompt, from loading one replica alone."""

    def __init__(self) -> None:
        self._requests: Counter[str] = Counter()

    @contextmanager
    def joining(self, wanted: Affinity) -> Iterator[str]:
        """The key to route by."""
        key = wanted.key
        while wanted.is_shared and self._requests[key] >= CROWD:
            key = _key(key)
        self._requests[key] += 1
        try:
            yield key
        finally:
            self._requests[key] -= 1
            if not self._requests[key]:
                del self._requests[key]


def _opening(messages: Any) -> list[object]:
    """Up to the first user message: all turns of a chat have it in common, and few other chats."""
    if isinstance(messages, str):
        return [messages]
    opening = []
    for message in messages:
        opening.append(message.get("content"))
        if message.get("role") == "user":
            break
    return opening


def _key(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=4).hexdigest()
