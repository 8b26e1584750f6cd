import asyncio
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx

from examples.served_model import Smoother
from tenuto.ops import Commit, Model, Receive, verb
from tenuto.ops.model import SideEvent
from tenuto.serve import create_app, process
from tenuto.state import FixedState, LatentBuffer, State

__all__ = ["Echo", "Smoother", "serving"]

Place = Path | None


class Echo(Model):
    """Keeps and returns its content. "count" commits without end, and "talk" only speaks."""

    identity = {"model": "echo"}  # noqa: RUF012
    made = 0

    def new_state(self, pool):
        return State(last=FixedState(), log=LatentBuffer())

    def start(self, state, log: "Place" = None):
        self.export(state, log)

    def prepare(self, content, dump=Path()):
        self.export(None, Path(dump).name and dump)
        return content

    def turn(self, state, request):
        match request:
            case str("count"):
                while True:
                    self.made += 1
                    state.log.append(len(state.log))
                    yield Commit(len(state.log))
            case str("talk"):
                for word in "abcd":
                    state.log.append(word)
                    yield SideEvent(word.upper())
                    yield word
            case str("listen"):
                while (heard := (yield Receive())) is not None:
                    state.log.append(heard)
                    yield Commit(object() if heard == "odd" else 1 / heard)
            case str("odd"):
                state.log.append("odd")
                return object()
            case _:
                state.last.commit(request)
        return request

    @verb
    def type_of(self, state, value):
        return f"{type(value).__name__} {getattr(value, 'dtype', '')}".strip()

    @verb
    def replay(self, state, items, times=1):
        for item in items:
            yield item * times
        return len(items)

    @verb
    def export(self, state, path: str | Path | None = None):
        if path:
            Path(path).write_text("written")


@contextmanager
def serving(engine, **options):
    """A real server on a thread of this process, which spares starting another."""
    listener, app = process.bind("127.0.0.1", 0), create_app(engine, **options)
    url, started = process.listen(listener), threading.Event()
    server = process.EmbeddedServer(process.configure(app, 1))

    async def serve():
        asyncio.get_running_loop().call_soon(started.set)
        await server.serve([listener])

    thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
    thread.start()
    started.wait()
    with engine, httpx.Client(base_url=f"{url}/v1", trust_env=False, timeout=60) as http:
        try:
            yield SimpleNamespace(url=url, engine=engine, app=app, http=http, stop=server.stop)
        finally:
            if thread.is_alive():
                server.stop()
            thread.join()
