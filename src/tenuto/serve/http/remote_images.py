"""Images named by URL. The server fetches one only from a host that its operator has allowed."""

import asyncio
import base64
import ipaddress
import re
import socket
import ssl
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from tenuto.errors import InvalidInput, import_extra
from tenuto.memory.budget import format_size

if TYPE_CHECKING:
    import httpx

ANY_PUBLIC_HOST = "*"
# For all the images of one request together.
MAX_URLS = 32
MAX_BYTES = 32 * 2**20
MAX_SECONDS = 20
MAX_REDIRECTS = 3


class _Refused(Exception):
    """Why one URL was not fetched."""


class RemoteImages:
    def __init__(self, hosts: Iterable[str]) -> None:
        names = [""] if isinstance(hosts, str) else [host.lower().strip("[]") for host in hosts]
        if not all(re.fullmatch(r"\*|[a-z0-9_.-]+|[0-9a-f]*(:[0-9a-f.]*){2,}", n) for n in names):
            raise InvalidInput(
                "image hosts are a list of names such as cdn.example.com, with no scheme or port, "
                f"or {ANY_PUBLIC_HOST!r} for any public host; not {hosts!r}"
            )
        self._hosts = set(names)
        if self._hosts:
            import_extra("httpx", "serve")
            self._tls = ssl.create_default_context()

    async def inline(self, images: list[dict[str, Any]]) -> None:
        """Turn what `remote_images_in` found into data URLs, in place."""
        urls = dict.fromkeys(image["url"] for image in images)
        if not urls:
            return
        if not self._hosts:
            raise InvalidInput(
                "this server fetches no URLs; send the image as a data URL, or start the server "
                "with --image-host"
            )
        if len(urls) > MAX_URLS:
            raise InvalidInput(f"a request may name {MAX_URLS} image URLs; send data URLs instead")
        room, deadline = MAX_BYTES, asyncio.get_running_loop().time() + MAX_SECONDS
        for url in urls:
            data = await self._fetch(url, room, deadline)
            room -= len(data)
            urls[url] = f"data:;base64,{base64.b64encode(data).decode()}"
        for image in images:
            image["url"] = urls[image["url"]]

    async def _fetch(self, url: str, room: int, deadline: float) -> bytes:
        import httpx

        try:
            async with asyncio.timeout_at(deadline):
                target = httpx.URL(url)
                for _ in range(MAX_REDIRECTS + 1):
                    if not isinstance(found := await self._get(target, room), str):
                        return found
                    target = target.join(found)
            cause = f"it redirects more than {MAX_REDIRECTS} times"
        except TimeoutError:
            cause = f"a request's images must arrive within {MAX_SECONDS} seconds"
        except _Refused as refusal:
            cause = str(refusal)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
            cause = f"{type(error).__name__}: {error!s:.100}"
        raise InvalidInput(f"cannot fetch {url!r:.100} ({cause}); send the image as a data URL")

    async def _get(self, url: "httpx.URL", room: int) -> bytes | str:
        """The body, or where it has moved to. No proxy, cookie or credential is ever used."""
        import httpx

        addresses = await self._addresses(url)
        # Compression is declined, since a small body could inflate past any limit.
        headers = {"Host": url.netloc.decode(), "Accept-Encoding": "identity"}
        headers |= {"Accept": "image/*", "User-Agent": "tenuto"}
        name = {"sni_hostname": url.raw_host.decode()}
        async with httpx.AsyncHTTPTransport(verify=self._tls, trust_env=False) as transport:
            while True:
                # By the address that was checked: a second look-up could give another.
                pinned = url.copy_with(host=addresses.pop(0))
                request = httpx.Request("GET", pinned, headers=headers, extensions=name)
                try:
                    answer = await transport.handle_async_request(request)
                except httpx.ConnectError:
                    if not addresses:
                        raise
                else:
                    async with aclosing(answer):
                        return await _read(answer, room)

    async def _addresses(self, url: "httpx.URL") -> list[str]:
        host = url.raw_host.decode()
        is_named = host in self._hosts
        if url.scheme not in ("http", "https") or not host:
            raise _Refused("it leads to no http or https address")
        if not (is_named or ANY_PUBLIC_HOST in self._hosts):
            raise _Refused(f"{host!r:.100} is not one of the server's --image-host names")
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        addresses = [str(each[4][0]) for each in sorted(found, key=lambda each: each[0])]
        if not (is_named or all(map(is_public, addresses))):
            raise _Refused(f"{host!r:.100} is private, and is not named by --image-host")
        return addresses


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    # Of IPv6, `is_reserved` covers the forms that wrap an IPv4 address, but for 6to4.
    wraps_another = parsed.is_reserved or getattr(parsed, "sixtofour", None)
    return parsed.is_global and not (parsed.is_multicast or wraps_another)


async def _read(answer: "httpx.Response", room: int) -> bytes | str:
    if answer.has_redirect_location:
        return answer.headers["location"]
    if answer.status_code != 200:
        raise _Refused(f"its host answered {answer.status_code}")
    data = bytearray()
    async for chunk in answer.aiter_raw():
        data += chunk
        if len(data) > room:
            raise _Refused(f"a request's images may take {format_size(MAX_BYTES)} in all")
    return bytes(data)


def remote_images_in(contents: Iterable[object]) -> list[dict[str, Any]]:
    """The images in these messages' contents that have http or https URLs."""
    return [image for content in contents for image in _remote_images(content)]


def _remote_images(content: object) -> Iterator[dict[str, Any]]:
    """What is malformed is left for the model to refuse."""
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "image_url", "image_url": {"url": str(url)} as image}:
                if url[:8].lower().startswith(("http://", "https://")):
                    yield image
