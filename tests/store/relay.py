"""A relay in front of the tests' S3 server, which can delay or answer a request itself."""

import asyncio
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

STALL = "stall"


class Relay:
    def __init__(self, port):
        self.port, self.url = port, None
        self.delay = 0
        self.interfere = lambda method, path: None
        """May give a status to answer with, or STALL."""
        self.requests = []
        self.most_at_once, self._delayed = Counter(), Counter()

    async def serve(self, reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port, limit=2**20)
        answers = asyncio.create_task(_copy(from_server, writer))
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                method, path, _ = head.decode().split(" ", 2)
                length = head.lower().partition(b"\ncontent-length:")[2].partition(b"\r")[0]
                body = await reader.readexactly(int(length or 0))
                self.requests.append((method, path))
                await self._wait(method)
                if (status := self.interfere(method, path)) is None:
                    to_server.write(head + body)
                elif status != STALL:
                    writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)
        answers.cancel()
        to_server.close()
        writer.close()

    async def _wait(self, method):
        self._delayed[method] += 1
        self.most_at_once |= self._delayed
        await asyncio.sleep(self.delay)
        self._delayed[method] -= 1


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**20):
            writer.write(data)
            await writer.drain()
    writer.close()


@contextmanager
def relay_to(url):
    relay, started, stop = Relay(urlsplit(url).port), threading.Event(), threading.Event()

    async def run():
        server = await asyncio.start_server(relay.serve, "127.0.0.1", 0, backlog=1024)
        relay.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        started.set()
        await asyncio.to_thread(stop.wait)
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(run(),))
    thread.start()
    started.wait()
    try:
        yield relay
    finally:
        stop.set()
        thread.join()
