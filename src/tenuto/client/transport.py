"""Requests to one server, whose failures come back as the library's errors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from tenuto import errors
from tenuto.errors import Disconnected, InvalidInput, TenutoError
from tenuto.wire.values import MSGPACK, pack, unpack

CONNECT_SECONDS = 10
_ERRORS: dict[str, type[TenutoError]] = {
    each.code: each
    for each in vars(errors).values()
    if isinstance(each, type) and issubclass(each, TenutoError)
} | {"too_large": InvalidInput, "replica_lost": Disconnected}


class Transport:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        self.url, self.timeout = _base_url(url), timeout
        key = (api_key or "").strip()  # As it is read from a file.
        if not (key.isascii() and key.isprintable()):
            raise InvalidInput("api_key holds a character that no key has; copy it again")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(
            base_url=f"{self.url}/v1/",
            headers=self._headers | {"Accept": f"{MSGPACK}, application/json"},
            timeout=httpx.Timeout(timeout, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None),
        )

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """An answer that is a success, with its body unread."""
        self._require_open()
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._refusal(response.status_code, response.read())
                yield response
        except httpx.TransportError as error:
            raise self.lost(error) from error

    def call(self, method: str, path: str, **options: Any) -> Any:
        with self.open(method, path, **options) as response:
            data = response.read()
        if response.headers.get("content-type") == MSGPACK:
            return unpack(data)
        try:
            return json.loads(data)
        except ValueError:
            raise self._refusal(response.status_code, data) from None

    def post(self, path: str, **fields: Any) -> Any:
        """For the routes that take only JSON."""
        try:
            content = json.dumps(fields, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"ids, counts and settings must be JSON data ({error})") from error
        return self.call("POST", path, content=content)

    def post_values(self, path: str, **fields: Any) -> Any:
        content = pack(fields, reads_files=True)
        return self.call("POST", path, content=content, headers={"Content-Type": MSGPACK})

    def connect(self, path: str) -> ClientConnection:
        """The caller closes it."""
        self._require_open()
        try:
            return connect(
                f"ws{self.url.removeprefix('http')}/v1/{path}",
                additional_headers=self._headers,
                compression=None,
                max_size=None,
                open_timeout=self.timeout,
            ).__enter__()
        except InvalidStatus as error:
            raise self._refusal(error.response.status_code, bytes(error.response.body)) from None
        except (OSError, WebSocketException) as error:
            raise self.lost(error) from error

    def lost(self, cause: Exception) -> Disconnected:
        why = str(cause) or type(cause).__name__
        return Disconnected(f"no answer from {self.url} ({why}); check the server and the network")

    def close(self) -> None:
        self._http.close()

    def _require_open(self) -> None:
        if self._http.is_closed:
            raise errors.Conflict("this client is closed; create another")

    def _refusal(self, status: int, body: bytes) -> TenutoError:
        try:
            return error_of(json.loads(body))
        except (ValueError, LookupError, TypeError):
            return Disconnected(
                f"{self.url} answered {status}, and not as tenuto does; check the address and "
                "any proxy"
            )


def error_of(body: dict[str, Any]) -> TenutoError:
    code = body["error"]["code"]
    error = _ERRORS.get(code, TenutoError)(body["error"]["message"])
    error.code = code
    return error


def segment(name: object, what: str) -> str:
    """One part of a path, whatever it holds."""
    if not (isinstance(name, str) and name):
        raise InvalidInput(f"{what} is text of at least one character, not {name!r:.80}")
    return quote(name, safe="", errors="surrogatepass").replace(".", "%2E")


def session_path(id: object) -> str:
    return f"sessions/{segment(id, 'a session id')}"


def _base_url(url: str) -> str:
    """The address that an OpenAI client takes, with `/v1`, serves too."""
    try:
        parsed = httpx.URL(url.strip())
    except (httpx.InvalidURL, AttributeError):
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query:
        raise InvalidInput(f"a server's address looks like http://127.0.0.1:8000, not {url!r:.80}")
    return str(parsed).rstrip("/").removesuffix("/v1")
