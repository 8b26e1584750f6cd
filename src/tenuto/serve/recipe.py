"""All that a server is made from, as plain data, so that any process can make it."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenuto.models.hub import short_name
from tenuto.serve.http.access import Access
from tenuto.serve.own_model import OwnModel
from tenuto.startup import uncollected

if TYPE_CHECKING:
    from fastapi import FastAPI

    from tenuto.api import AsyncEngine


@dataclass(frozen=True, repr=False)  # It may hold keys.
class Recipe:
    model: str
    engine: Mapping[str, Any]
    """The keywords of `Engine`. Those that it lacks go to the model."""
    app: Mapping[str, Any]
    """The keywords of `create_app`."""
    drain: int = 20
    verbose: bool = False

    def access(self) -> Access:
        return Access(self.app.get("api_keys"), self.app.get("allow_origins", ()))

    def start_log(self) -> logging.Logger:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("tenuto.models").setLevel(logging.INFO)
        log = logging.getLogger("tenuto.serve")
        log.setLevel(logging.DEBUG if self.verbose else logging.INFO)
        return log

    @uncollected()
    def make(self, **app_options: Any) -> tuple["AsyncEngine", "FastAPI"]:
        """Load the model. The caller closes the engine."""
        from tenuto.serve import create_app

        engine = self._open_engine()
        try:
            app = create_app(engine, **{**self.app, **app_options, "name": self._name()})
        except BaseException:
            with ThreadPoolExecutor(1) as elsewhere:  # A replica's own thread is running a loop.
                elsewhere.submit(asyncio.run, engine.close()).result()
            raise
        return engine, app

    def _open_engine(self) -> "AsyncEngine":
        from tenuto.api import AsyncEngine, Engine

        if not (own := OwnModel.named_by(self.model)):
            return AsyncEngine(self.model, **self.engine)
        known = {*inspect.signature(Engine).parameters, "listen", "voice"} - {"model"}
        for_model = {name: value for name, value in self.engine.items() if name not in known}
        rest = {name: value for name, value in self.engine.items() if name in known}
        return AsyncEngine(own.load(for_model), **rest)

    def _name(self) -> str:
        if own := OwnModel.named_by(self.model):
            return self.app.get("name") or own.name
        return self.app.get("name") or short_name(self.model)
