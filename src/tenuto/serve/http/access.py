"""Who may call: API keys, which are tenants, and the pages that a browser may call from."""

import hashlib
import ipaddress
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import webencodings
from starlette.datastructures import Headers

from tenuto.errors import InvalidInput
from tenuto.serve.http.errors import Refusal

# RFC 6750's token. Anything else in a file is more likely a separator or a quote than a key.
_KEY = re.compile(r"[A-Za-z0-9._~+/-]+=*")
_KEY_RULE = "a key is made of letters, digits and -._~+/, perhaps ending in ="


def read_keys(path: Path) -> list[str]:
    """One key a line; blank lines and `#` comments are skipped."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read the keys file {path}: {error.strerror}") from error
    text, _ = webencodings.decode(data, "utf-8")
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        if key := re.sub(r"(^|\s)#.*", "", line).strip():
            if not _KEY.fullmatch(key):  # The line may be a secret, so it is not repeated.
                raise InvalidInput(f"{path}, line {number}: give one key a line; {_KEY_RULE}")
            keys.append(key)
    if not keys:
        raise InvalidInput(f"{path} holds no keys; give one key a line")
    return keys


def tenant_of(key: str) -> str:
    """A hash, so that neither the store nor the log holds a key."""
    return "key-" + hashlib.sha256(key.encode()).hexdigest()[:32]


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Access:
    def __init__(self, keys: Iterable[str] | None, origins: Iterable[str]) -> None:
        self._tenants = None
        if keys is not None:
            keys = [] if isinstance(keys, str) else list(keys)
            if not keys or not all(map(_KEY.fullmatch, keys)):
                raise InvalidInput(f"api_keys must be a list of one key or more; {_KEY_RULE}")
            self._tenants = set(map(tenant_of, keys))
        self.origins = [origin.lower().removesuffix("/") for origin in origins]
        for origin in self.origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise InvalidInput(f"an origin looks like https://example.com, not {origin!r}")
        self._hosts = {_hostname(origin) for origin in self.origins}

    def check_site(self, headers: Headers, local_address: str) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        # Another site can point its own name at 127.0.0.1, and its pages then count as ours.
        if self._tenants is None and is_loopback(local_address):
            name = _hostname(f"//{host}")
            if not (is_loopback(name) or name in {"", "0.0.0.0", *self._hosts}):
                raise _forbidden(f"the host name {name!r:.80}")
        if origin and origin not in self.origins and origin.partition("://")[2] != host:
            raise _forbidden(f"a page of {origin!r:.80}")

    def identify(self, headers: Headers) -> str:
        """The caller's tenant."""
        if self._tenants is None:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        tenant = tenant_of(key.strip())
        if scheme.lower() in ("bearer", "api-key") and tenant in self._tenants:
            return tenant
        message = "give one of this server's API keys, as `Authorization: Bearer KEY`"
        raise Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return url


def _forbidden(who: str) -> Refusal:
    message = f"{who} may not use this server; if it is yours, name it with --allow-origin"
    return Refusal(403, "forbidden_origin", message)
