"""The id of a spoken answer, by which a client sends it back as history.

It is the answer's text, encrypted for its tenant. So the server keeps nothing of a stateless chat,
and a log that holds the id does not hold the text.
"""

import base64
import os
from contextlib import suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tenuto.media.text import from_base64
from tenuto.serve.http.errors import invalid
from tenuto.store import Store
from tenuto.store.backend import SERVER

_PREFIX = "audio_"
_PLAIN_PREFIX = "audio_text_"
"""Clients may have stored ids from 0.1.0, which are the text in base64."""
_NEVER = 2**31 - 1
_NAME_BYTES, _NONCE_BYTES, _SECRET_BYTES = 16, 12, 32


class AudioIds:
    """The secret is kept in the store, if there is one, for later servers and other replicas."""

    def __init__(self, store: Store | None, *, issues: bool) -> None:
        self._store = store
        self._ciphers: dict[str, AESGCM] = {}
        self._name = self._find_or_make_secret() if issues else ""

    def reference_to(self, text: str, tenant: str) -> dict[str, Any]:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = self._ciphers[self._name].encrypt(nonce, text.encode(), tenant.encode())
        id = _PREFIX + self._name + base64.urlsafe_b64encode(nonce + sealed).decode()
        return {"id": id, "expires_at": _NEVER}

    def transcript(self, audio: object, tenant: str) -> str:
        """Of an assistant message's `audio`. It may read the store."""
        with suppress(ValueError, InvalidTag):
            match audio:
                case {"transcript": str(text)}:
                    return text
                case {"id": str(id)} if id.startswith(_PLAIN_PREFIX):
                    return from_base64(id.removeprefix(_PLAIN_PREFIX)).decode()
                case {"id": str(id)}:
                    rest, cut = id.removeprefix(_PREFIX), 2 * _NAME_BYTES
                    name, data = bytes.fromhex(rest[:cut]).hex(), from_base64(rest[cut:])
                    if cipher := self._cipher(name):
                        nonce, sealed = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
                        return cipher.decrypt(nonce, sealed, tenant.encode()).decode()
        cause = "an assistant message's audio has no id that this server, or its store, gave you"
        raise invalid(f"{cause}; send its transcript as the content instead", "messages")

    def _cipher(self, name: str) -> AESGCM | None:
        if name not in self._ciphers and self._store:
            secret = self._store.backend.get(SERVER, f"secret-{name}")
            if secret and len(secret) == _SECRET_BYTES:  # Another server may be writing it.
                self._ciphers[name] = AESGCM(secret)
        return self._ciphers.get(name)

    def _find_or_make_secret(self) -> str:
        for note in self._store.backend.names(SERVER) if self._store else ():
            if note.startswith("secret-") and self._cipher(name := note.removeprefix("secret-")):
                return name
        name, secret = os.urandom(_NAME_BYTES).hex(), os.urandom(_SECRET_BYTES)
        if self._store:
            self._store.note(f"secret-{name}", secret)
        self._ciphers[name] = AESGCM(secret)
        return name
