"""All that a server is made from, as plain data, so that any process can make it."""

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenuto.serve.http.access import Access
from tenuto.startup import uncollected

if TYPE_CHECKING:
    from fastapi import FastAPI

    from tenuto.api import AsyncEngine


@dataclass(frozen=True, repr=False)  # It may hold keys.
class Recipe:
    model: str
    engine: Mapping[str, Any]
    """The keywords of `Engine`."""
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
        from tenuto.api import AsyncEngine
        from tenuto.serve import create_app

        engine = AsyncEngine(self.model, **self.engine)
        try:
            app = create_app(engine, **{**self.app, **app_options, "name": self._name()})
        except BaseException:
            with ThreadPoolExecutor(1) as elsewhere:  # A replica's own thread is running a loop.
                elsewhere.submit(asyncio.run, engine.close()).result()
            raise
        return engine, app

    def _name(self) -> str:
        folder = Path(self.model)
        return self.app.get("name") or (folder.resolve().name if folder.is_dir() else self.model)
