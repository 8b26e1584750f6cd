"""What clients talk to: finds each request's replica, and passes bytes to it and back.

Ray chooses the replica, but the bytes go over plain HTTP. So a streamed token needs no Ray message,
a slow or departed client is felt as such, and a front that dies leaves nothing held in its name.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import TypeVar

import aiohttp
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket
from yarl import URL

from tenuto.serve.cluster import affinity, robots, sockets
from tenuto.serve.cluster.listener import HEADER, Address
from tenuto.serve.http.access import Access
from tenuto.serve.http.context import CONTEXT_KEY, RequestContext, context_in
from tenuto.serve.http.errors import REFUSAL_HEADER, Refusal, shutting_down
from tenuto.serve.http.events import event
from tenuto.serve.http.json_body import MEDIA_BODY_BYTES
from tenuto.serve.http.middleware import arrived_at, until_client_leaves
from tenuto.serve.process import MAX_WEBSOCKET_MESSAGE

Choose = Callable[[str], Awaitable[Address]]
"""Gives the replica for a key, once there is any."""
Answer = TypeVar("Answer")

WAIT_SECONDS = 60
"""How long a request waits for a replica, as while Ray replaces the only one."""
RETRY_SECONDS = 0.1

_NOT_RELAYED = (HEADER, "connection", "keep-alive", "transfer-encoding", "upgrade", "expect")


class Front:
    def __init__(self, access: Access, choose: Choose) -> None:
        self._access, self._choose = access, choose
        self._crowds = affinity.Crowds()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return
        context = RequestContext()
        scope = {**scope, CONTEXT_KEY: context}
        try:
            if scope["type"] == "http":
                await until_client_leaves(self._relay, scope, receive, send)
            else:
                await self._relay_socket(scope, receive, send)
        except ClientDisconnect:
            pass
        except Refusal as refusal:
            if not context.status:
                await refusal.response()(scope, receive, send)
        except asyncio.CancelledError:
            if scope["type"] == "http" and not context.status:
                await shutting_down().response()(scope, receive, send)
            raise

    async def close(self) -> None:
        await self._client.close()

    @cached_property
    def _client(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, tenant, path = _Body(Request(scope, receive)), self._tenant(scope), _path(scope)
        if tenant is not None and affinity.needs_body(scope["method"], path):
            context, data = context_in(scope), await body.peek()
            context.body_bytes = len(data)
            wanted = await context.off_loop(affinity.of_body, tenant, path, data)
        else:
            wanted = affinity.of_path(tenant or "", path)

        async def request(address: Address) -> aiohttp.ClientResponse:
            return await self._client.request(
                scope["method"],
                _url(address, scope),
                headers=_headers(address, scope, key),
                data=await body.to_send(),
                allow_redirects=False,
            )

        with self._crowds.joining(wanted) as key:
            answer = await self._reach(key, request)
            try:
                await _pass_back(answer, send)
            finally:
                answer.close()  # If it is unfinished, the replica sees a client hang up.

    async def _reach(self, key: str, connect: Callable[[Address], Awaitable[Answer]]) -> Answer:
        """A replica that has gone stays the choice until Ray sees it. It was sent nothing."""
        deadline = asyncio.get_running_loop().time() + WAIT_SECONDS
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    address = await self._choose(key)
            except TimeoutError:
                raise no_replica() from None
            try:
                return await connect(address)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                if asyncio.get_running_loop().time() > deadline:
                    raise no_replica() from error
                await asyncio.sleep(RETRY_SECONDS)
            except aiohttp.ClientError as error:
                raise _lost() from error

    async def _relay_socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        @asynccontextmanager
        async def dial(wanted: affinity.Affinity) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
            async def connect(address: Address) -> aiohttp.ClientWebSocketResponse:
                headers = _headers(address, scope, wanted.key)
                try:
                    return await self._client.ws_connect(
                        _url(address, scope),
                        headers=[each for each in headers if "sec-websocket-" not in each[0]],
                        protocols=scope.get("subprotocols", ()),
                        max_msg_size=MAX_WEBSOCKET_MESSAGE,
                    )
                except aiohttp.WSServerHandshakeError as error:
                    if error.headers and REFUSAL_HEADER in error.headers:
                        raise Refusal(
                            error.status, **json.loads(error.headers[REFUSAL_HEADER])
                        ) from None
                    raise

            async with await self._reach(wanted.key, connect) as replica:
                yield replica

        self._access.check_site(Headers(scope=scope), arrived_at(scope))
        tenant = self._access.identify(Headers(scope=scope))
        client = WebSocket(scope, receive, send)
        wanted = affinity.of_socket(tenant, _path(scope), client.query_params.get("session"))
        if wanted is None:
            await robots.relay(client, tenant, dial)
            return
        async with dial(wanted) as replica:
            await client.accept(replica.protocol)
            await sockets.relay(client, replica)

    def _tenant(self, scope: Scope) -> str | None:
        """None for a stranger, whose body is not worth holding. The replica does the refusing."""
        with suppress(Refusal):
            return self._access.identify(Headers(scope=scope))
        return None


class _Body:
    def __init__(self, request: Request) -> None:
        self._headers, self._rest = request.headers, request.stream()
        self._read = bytearray()

    async def peek(self) -> bytes:
        """All of it, or nothing if it is longer than any replica takes."""
        async for chunk in self._rest:
            self._read += chunk
            if len(self._read) > MEDIA_BODY_BYTES:
                return b""
        return bytes(self._read)

    async def to_send(self) -> AsyncIterator[bytes] | None:
        if "content-length" in self._headers or "transfer-encoding" in self._headers:
            return self._chunks()
        await self.peek()  # Only past the body's end is a client watched for leaving.
        return None

    async def _chunks(self) -> AsyncIterator[bytes]:
        yield bytes(self._read)
        async for chunk in self._rest:
            yield chunk


async def _pass_back(answer: aiohttp.ClientResponse, send: Send) -> None:
    headers = [each for each in answer.raw_headers if each[0].lower() != b"transfer-encoding"]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    last = b""
    try:
        async for chunk in answer.content.iter_any():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except aiohttp.ClientError as error:
        if answer.content_type != "text/event-stream":
            raise _lost() from error
        last = event(_lost().body).encode()
    await send({"type": "http.response.body", "body": last})


def _path(scope: Scope) -> str:
    """With its escapes, and without the prefix that the application is deployed under."""
    return str(scope["raw_path"].decode("latin-1").removeprefix(scope.get("root_path", "")))


def _url(address: Address, scope: Scope) -> URL:
    """Built from parts, so that no path can name another host."""
    replica, query = URL(address.url), scope["query_string"].decode("latin-1")
    return URL.build(
        scheme=replica.scheme,
        authority=replica.raw_authority,
        path="/" + _path(scope).removeprefix("/"),
        query_string=query,
        encoded=True,
    )


def _headers(address: Address, scope: Scope, key: str) -> list[tuple[str, str]]:
    given = [(name.decode(), value.decode(errors="replace")) for name, value in scope["headers"]]
    relayed = [each for each in given if each[0] not in _NOT_RELAYED]
    return [*relayed, address.header(key, arrived_at(scope))]


def no_replica() -> Refusal:
    message = "no replica is running; try again shortly"
    return Refusal(503, "no_replica", message, headers={"Retry-After": "5"})


def _lost() -> Refusal:
    message = (
        "the replica stopped before it had answered; send the request again, and a turn with the "
        "same Idempotency-Key, since it may have committed"
    )
    return Refusal(503, "replica_lost", message, headers={"Retry-After": "1"})
