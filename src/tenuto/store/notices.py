"""An erase leaves a notice, so that no other process writes the erased prefixes back.

The eraser posts its notice and then removes the prefixes. A writer reads the notices before and
after it writes, so at least one of the two sees the other.
"""

import secrets

from tenuto.errors import StoreError
from tenuto.store.backend import SERVER, Backend
from tenuto.store.keys import tag_of

_START = "erased-"
_NONCE_BYTES = 8


class Notices:
    """Each names a tenant by its tag, and replaces that tenant's earlier ones."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._seen: set[str] = set()

    def post(self, tenant: str) -> None:
        start = _START + tag_of(tenant).hex()
        self._seen.add(name := start + secrets.token_hex(_NONCE_BYTES))
        try:
            earlier = [each for each in self._backend.names(SERVER) if each.startswith(start)]
            self._backend.put(SERVER, {name: b""})
        except StoreError as error:
            # Then only release 0.1.0 has used the folder, and it reads no notice.
            if isinstance(error.__cause__, FileNotFoundError):
                return
            raise
        self._backend.remove(SERVER, earlier)

    def read(self) -> tuple[bytes, ...]:
        """The tags of the tenants that others have erased from since the last call."""
        names = {name for name in self._backend.names(SERVER) if name.startswith(_START)}
        new, self._seen = names - self._seen, names
        return tuple(bytes.fromhex(name.removeprefix(_START))[:-_NONCE_BYTES] for name in new)
