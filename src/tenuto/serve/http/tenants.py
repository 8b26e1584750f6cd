"""API keys, and the tenants that they stand for."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import webencodings

from tenuto.errors import InvalidInput
from tenuto.store import Store
from tenuto.store.backend import SERVER

OPERATOR = "operator"
"""The tenant that may see the whole server's totals."""

# The key is RFC 6750's token. Anything else is more likely a separator or a quote than a key.
_ENTRY = re.compile(r"(?:([\w.@-]{1,64}):[ \t]+)?([A-Za-z0-9._~+/-]+=*)")
_RULE = (
    "write KEY or `TENANT: KEY`; a key is made of letters, digits and -._~+/, perhaps ending in ="
)


def read_keys(path: Path) -> list[str]:
    """One entry a line; blank lines and `#` comments are skipped."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8")
    except OSError as error:
        raise InvalidInput(f"cannot read the keys file {path}: {error.strerror}") from error
    entries = []
    for number, line in enumerate(text.splitlines(), 1):
        if entry := re.sub(r"(^|\s)#.*", "", line).strip():
            if not _ENTRY.fullmatch(entry):  # The line may be a secret, so it is not repeated.
                raise InvalidInput(f"{path}, line {number}: give one key a line; {_RULE}")
            entries.append(entry)
    if not entries:
        raise InvalidInput(f"{path} holds no keys; give one key a line")
    return entries


class Tenants:
    """A tenant may have several keys. A key with no tenant's name is a tenant of its own."""

    def __init__(self, entries: Iterable[str]) -> None:
        found = [] if isinstance(entries, str) else list(map(_ENTRY.fullmatch, entries))
        if not found or not all(found):
            raise InvalidInput(f"api_keys must be a list of one key or more; {_RULE}")
        self._by_hash: dict[str, str] = {}
        for name, key in (each.groups() for each in found if each):
            tenant = name or _hashed(key)
            if (other := self._by_hash.setdefault(_hashed(key), tenant)) != tenant:
                raise InvalidInput(f"{other} and {tenant} have the same key; give each its own")
        self._names = set(self._by_hash.values())

    def of_key(self, key: str) -> str | None:
        return self._by_hash.get(_hashed(key))

    def sees_all(self, tenant: str) -> bool:
        return tenant == OPERATOR or len(self._names) == 1

    def refuse_to_strand(self, store: Store) -> None:
        """Refuse new entries that may be meant for the sessions of a key that had no tenant."""
        noted = set(store.backend.names(SERVER))
        for hash, tenant in self._by_hash.items():
            note = hash if tenant == hash else _hashed(f"{tenant}: {hash}")
            if note in noted:
                continue
            # A new key may replace one that is gone, and a name may have been put to an old key.
            for other in sorted((noted if tenant == hash else {hash}) - self._names):
                if next(store.listings(other, batch=1), None):
                    raise InvalidInput(
                        f"the store has sessions of the tenant {other}, which no key now reaches. "
                        f"To keep them, write the key that you changed as `{other}: KEY`. For a "
                        "new tenant, give a new key and a name, as in `ada: KEY`"
                    )
            store.note(note, b"")


def _hashed(key: str) -> str:
    """So that neither the store nor the log holds a key."""
    return "key-" + hashlib.sha256(key.encode()).hexdigest()[:32]
