"""A stream's WebSocket. A thread sorts what arrives, so one caller may read as another sends."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from websockets.exceptions import ConnectionClosed

from tenuto.client.transport import Transport, error_of
from tenuto.errors import InvalidInput, TenutoError
from tenuto.wire.values import MAX_BYTES, pack, unpack

CLOSE_SECONDS = 10
_LAST = ("end", "closed", "error")

Message = dict[str, Any]


class Channel:
    def __init__(self, transport: Transport, path: str) -> None:
        self.outputs: deque[Message] = deque()
        self.last: Message | TenutoError | None = None
        """How the turn ended, once it has."""
        self.max_bytes = MAX_BYTES
        self._transport, self._socket = transport, transport.connect(path)
        self._answers: deque[Message] = deque()
        self._asking = threading.Lock()
        self._changed = threading.Condition()
        threading.Thread(target=self._listen, name="tenuto-stream", daemon=True).start()

    def tell(self, **message: Any) -> None:
        self._send(self._packed(message))

    def ask(self, **message: Any) -> Message | None:
        """The answer, or None if the turn ended first. A refusal is raised."""
        data = self._packed(message)
        with self._asking:
            try:
                self._send(data)
                self.wait(lambda: self._answers)
            except BaseException:  # Its answer would be taken for the next one's.
                self.close()
                raise
            answer = self._answers.popleft() if self._answers else None
        if answer and answer["type"] == "refused":
            raise error_of(answer)
        return answer

    def wait(self, until: Callable[[], object]) -> None:
        """Or until the turn ends."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.last or until(), self._transport.timeout):
                raise self._transport.lost(TimeoutError("timed out"))

    def close(self) -> None:
        """The server answers once the session is free."""
        if not self.last:
            self.tell(type="close")
            with self._changed:
                self._changed.wait_for(lambda: self.last, CLOSE_SECONDS)
        self._socket.close()

    def _packed(self, message: Message) -> bytes:
        data = pack(message, reads_files=True)
        if len(data) > self.max_bytes:
            raise InvalidInput(
                f"the input is {len(data):,} bytes, and the limit is {self.max_bytes:,}; "
                "send it in parts"
            )
        return data

    def _send(self, data: bytes) -> None:
        with suppress(ConnectionClosed):  # The listener says why.
            self._socket.send(data)

    def _listen(self) -> None:
        last: Message | TenutoError
        try:
            while (message := unpack(self._socket.recv(decode=False)))["type"] not in _LAST:
                with self._changed:
                    is_output = message["type"] in ("output", "event")
                    (self.outputs if is_output else self._answers).append(message)
                    self._changed.notify_all()
            last = error_of(message) if message["type"] == "error" else message
        except TenutoError as error:
            last = error
        except Exception as error:
            last = self._transport.lost(error)
        with self._changed:
            self.last = last
            self._changed.notify_all()
        self._socket.close()
