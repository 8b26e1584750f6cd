"""The real server around a decoder that a test can slow down, fail or put words into."""

import threading
import time
from collections import deque

from fastapi import Request

import tenuto.serve.app
import tenuto.serve.http.middleware
from tenuto.cli import main as run_command
from tenuto.kernels.batch import Logits
from tenuto.kernels.runner import HostDecoder
from tenuto.store.folder import Folder

PROGRAM = "from tests.serve.puppet import main; main()"


class Puppet(HostDecoder):
    def __init__(self, model):
        self._decoder, self._tokenizer = model.decoder, model.tokenizer
        self._model = model
        self._running, self.storing = threading.Event(), threading.Event()
        self.direct()

    def __getattr__(self, name):
        return getattr(self._decoder, name)

    def direct(
        self,
        say=None,
        delay=0,
        hold=False,
        fail_after=None,
        patience=60,
        hold_store=False,
        speculates=False,
    ):
        """The next tokens spell `say`, or each in a list, and end. By default all is as usual."""
        self._model.speculates = speculates  # A script has one token for each step.
        end = min(self._tokenizer.end_tokens)
        replies = [say] if isinstance(say, str) else say or []
        self._script = deque(
            token for text in replies for token in [*self._tokenizer.encode(text), end]
        )
        self._delay, self._fail_after = delay, fail_after
        tenuto.serve.http.middleware.PATIENCE_SECONDS = patience
        (self._running.clear if hold else self._running.set)()
        (self.storing.clear if hold_store else self.storing.set)()

    def step(self, arenas, segments):
        self._running.wait()
        if self._delay:
            time.sleep(self._delay)
        if self._fail_after is not None:
            if not self._fail_after:
                raise RuntimeError("injected")
            self._fail_after -= 1
        return [self._scripted(logits) for logits in self._decoder.step(arenas, segments)]

    def _scripted(self, logits):
        if not self._script:
            return logits
        token, values = self._script.popleft(), logits.values.copy()
        values[token] = 1000
        return Logits(values, token, 1000.0)


def main():
    create_app = tenuto.serve.app.create_app

    def create_with_strings(engine, **options):
        app = create_app(engine, **options)
        chat = getattr(engine.model, "chat", engine.model)
        chat.decoder = puppet = Puppet(chat)
        swap = Folder.swap
        Folder.swap = lambda *arguments: puppet.storing.wait() and swap(*arguments)

        @app.post("/puppet", include_in_schema=False)
        async def direct(request: Request):
            puppet.direct(**await request.json())

        @app.get("/puppet/pages", include_in_schema=False)
        async def pages():
            pool = engine._engine._runtime.pool
            pool.audit()
            return pool.held_pages

        return app

    tenuto.serve.app.create_app = create_with_strings
    run_command()
