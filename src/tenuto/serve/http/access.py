"""Who may call: the holders of API keys, and the pages that a browser may call from."""

import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from tenuto.errors import InvalidInput
from tenuto.serve.http.errors import Refusal
from tenuto.serve.http.tenants import Tenants

_KEY_AS_PROTOCOL = r"openai-insecure-api-key\.([^,\s]+)"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Access:
    def __init__(self, keys: Iterable[str] | None, origins: Iterable[str]) -> None:
        self.tenants = None if keys is None else Tenants(keys)
        self.origins = [origin.lower().removesuffix("/") for origin in origins]
        for origin in self.origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise InvalidInput(f"an origin looks like https://example.com, not {origin!r}")
        self._hosts = {_hostname(origin) for origin in self.origins}

    def check_site(self, headers: Headers, local_address: str) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        # Another site can point its own name at 127.0.0.1, and its pages then count as ours.
        if self.tenants is None and is_loopback(local_address):
            name = _hostname(f"//{host}")
            if not (is_loopback(name) or name in {"", "0.0.0.0", *self._hosts}):
                raise _forbidden(f"the host name {name!r:.80}")
        if origin and origin not in self.origins and origin.partition("://")[2] != host:
            raise _forbidden(f"a page of {origin!r:.80}")

    def identify(self, headers: Headers) -> str:
        """The caller's tenant."""
        if self.tenants is None:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = key if scheme.lower() in ("bearer", "api-key") else "", headers.get("x-api-key", "")
        # A browser can give a WebSocket no header, so OpenAI's clients name a protocol instead.
        offered = re.findall(_KEY_AS_PROTOCOL, headers.get("sec-websocket-protocol", ""))
        for key in (*keys, *offered[:1]):
            if tenant := self.tenants.of_key(key.strip()):
                return tenant
        message = "give one of this server's API keys, as `Authorization: Bearer KEY`"
        raise Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})

    def sees_all(self, tenant: str) -> bool:
        """Whether the whole server's totals would show it nothing that it should not know."""
        return self.tenants is None or self.tenants.sees_all(tenant)


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return url


def _forbidden(who: str) -> Refusal:
    message = f"{who} may not use this server; if it is yours, name it with --allow-origin"
    return Refusal(403, "forbidden_origin", message)
